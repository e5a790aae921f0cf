"""What each setting of a run bears on. A field declares its role, and whoever compares two runs names some roles."""

import enum

from pydantic.fields import FieldInfo

from jaxattn.runtime.schema import Section


class Role(enum.Flag):
    SHAPE = enum.auto()  # which weights there are, and the maths that they go through
    ROPE = enum.auto()  # how positions are encoded, which can change without changing a weight
    SETUP = enum.auto()  # what a run shares with every run that continues it, such as the optimiser and the seed
    LEARNING = enum.auto()  # the budget, the batches, the schedule, and the weights that training starts from
    DATA = enum.auto()  # the tokens
    CODE = enum.auto()  # the source of the mixers and of the task
    SCORING = enum.auto()  # how the test score is measured
    PROBES = enum.auto()  # what is measured beside that score
    SPEED = enum.auto()  # time and memory, but not the result
    HOUSEKEEPING = enum.auto()  # how often the run validates and saves
    NAME = enum.auto()  # a preset or a path. What it stands for is compared in its place.

    # All that decides the trained weights.
    TRAINING = SHAPE | ROPE | SETUP | LEARNING | DATA | CODE
    ANY = TRAINING | SCORING | PROBES | SPEED | HOUSEKEEPING | NAME


def declared_role(field: FieldInfo) -> Role | None:
    """Returns the role in a field's `Annotated` type. A field without one has the role of its section."""
    return next((note for note in field.metadata if isinstance(note, Role)), None)


def keys_with(section: type[Section], roles: Role) -> tuple[str, ...]:
    """Lists the keys of a section that declare one of those roles."""
    declared = {key: declared_role(field) for key, field in section.model_fields.items()}
    return tuple(key for key, role in declared.items() if role and role in roles)
