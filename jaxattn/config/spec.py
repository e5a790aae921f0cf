"""A run as it was resolved, and the one way to tell whether two runs are the same."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from jaxattn.config.key_roles import Role, declared_role
from jaxattn.config.run import RunConfig
from jaxattn.runtime.schema import Section

# Two machines round an optimiser's updates differently by far less than this.
_FINGERPRINT_TOLERANCE = 1e-4


class Digests(Section):
    """What the names in a config stood for. None is unknown, as in an old folder, and is never a difference.

    A field's description is what a message calls it, with a mapping's key in the braces.
    """

    data: Annotated[dict[str, str | None] | None, Role.DATA] = Field(default=None, description="the {} data")
    starts: Annotated[str | None, Role.DATA] = Field(default=None, description="the token that starts a sequence")
    end_tokens: Annotated[str | None, Role.DATA] = Field(default=None, description="the token that ends a document")
    code: Annotated[dict[str, str] | None, Role.CODE] = Field(default=None, description="the source of {}")
    # By "continued" or "fine-tuned". It is empty for a run from scratch.
    start: Annotated[dict[str, str | None] | None, Role.LEARNING] = Field(default=None, description="the {} model")
    optimizer: Annotated[list[float] | None, Role.LEARNING] = Field(
        default=None, description="the optimiser's schedule"
    )
    scoring: Annotated[str | None, Role.SCORING] = Field(
        default=None, description="the choice of held-out tokens to score"
    )
    probes: Annotated[dict[str, str] | None, Role.PROBES] = Field(
        default=None, description="the source of the probe {}"
    )


class Change(NamedTuple):
    """One way in which two runs differ."""

    key: str  # a config's dotted key, or words for a digest
    role: Role
    old: Any = None
    new: Any = None
    is_of_a_digest: bool = False

    def __str__(self) -> str:
        return f"{self.key} differs" if self.is_of_a_digest else f"{self.key} was {self.old}, now {self.new}"

    def side_by_side(self) -> str:
        """Words the change for two runs of which neither came first."""
        return str(self) if self.is_of_a_digest else f"{self.key} is {self.old} and {self.new}"


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """All that a run's weights and scores depend on. Its folder stores it, as `config.yaml` and in `run.json`."""

    config: RunConfig
    digests: Digests = dataclasses.field(default_factory=Digests)
    # The ways in which an earlier release trained it that this one no longer has.
    outdated: tuple[str, ...] = ()

    def diff(self, other: "RunSpec", roles: Role) -> list[Change]:
        """Lists how `other` differs from this run, in the settings that have one of those roles."""
        changes = [*self._config_changes(other), *self._digest_changes(other)]
        for what in sorted(set(self.outdated) ^ set(other.outdated)):
            changes.append(Change(what, Role.SETUP, is_of_a_digest=True))
        return [change for change in changes if change.role in roles]

    @functools.cached_property
    def _settings(self) -> dict[str, tuple[Role, Any]]:
        return self.config.settings()

    def _config_changes(self, other: "RunSpec") -> Iterator[Change]:
        for key, (role, _) in sorted((self._settings | other._settings).items()):
            _, old = self._settings.get(key, (role, None))
            _, new = other._settings.get(key, (role, None))
            if old != new:
                yield Change(key, role, old, new)

    def _digest_changes(self, other: "RunSpec") -> Iterator[Change]:
        for name, field in Digests.model_fields.items():
            role = declared_role(field)
            assert role and field.description
            old = getattr(self.digests, name)
            new = getattr(other.digests, name)
            if isinstance(old, dict) and isinstance(new, dict):
                for key in old | new:
                    if key not in old or key not in new or _differ(old[key], new[key]):
                        yield Change(field.description.format(key), role, is_of_a_digest=True)
            elif _differ(old, new):
                yield Change(field.description, role, is_of_a_digest=True)


def _differ(old: Any, new: Any) -> bool:
    if old is None or new is None:
        return False
    if isinstance(old, list):
        return len(old) != len(new) or not np.allclose(old, new, rtol=_FINGERPRINT_TOLERANCE, atol=0)
    return old != new


def in_words(changes: list[Change]) -> str:
    return "; ".join(map(str, changes))
