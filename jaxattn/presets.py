"""Reads configs: a size's preset, under an architecture's, under the user's file, under `key=value` overrides."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from jaxattn.errors import InputError, missing_path, unknown

Tree = dict[str, Any]

_PACKAGE = Path(__file__).parent
# A wheel carries the presets inside the package; a checkout has them beside it.
_PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_BUDGETS = {"steps", "flops", "tokens", "seconds"}


def preset_names(kind: str) -> list[str]:
    return sorted(path.stem for path in (_PRESETS / f"{kind}s").glob("*.yaml"))


def preset(kind: str, name: object) -> Tree:
    if name not in preset_names(kind):
        raise unknown(kind, str(name), preset_names(kind))
    return read_yaml(_PRESETS / f"{kind}s" / f"{name}.yaml")


def names_a_file(config: str) -> bool:
    """Whether a command's CONFIG is a path. A bare word is a preset's name."""
    return bool(Path(config).suffix.lower() in (".yaml", ".yml") or Path(config).parent.name or Path(config).is_file())


def read_yaml(path: Path) -> Tree:
    if not path.exists():
        raise missing_path("config", path)
    tree = _parse(path.read_bytes(), str(path))
    if not isinstance(tree, dict | None):
        raise InputError(f"{path} must be a mapping of keys to values")
    return tree or {}


def to_yaml(tree: Tree) -> str:
    text = io.StringIO()
    YAML().dump(tree, text)
    return text.getvalue()


def _parse(text: str | bytes, source: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = " ".join(str(getattr(error, "problem", error)).split())
        raise InputError(f"{source}{f', line {mark.line + 1}' if mark else ''}: {problem}") from None


def parse_overrides(overrides: Iterable[str]) -> Tree:
    """Scalars stay text for the schema to convert, so that a path is never mistaken for YAML."""
    tree: Tree = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not key or not equals:
            raise InputError(f"{override!r} is not an override; write key=value, as in train.steps=100")
        value: Any = _parse(text, key) if text.startswith(("[", "{")) or text == "null" else text
        for part in reversed(key.split(".")):
            value = {part: value}
        tree = merge(tree, value)
    return tree


def merge(base: Tree, top: Tree) -> Tree:
    """Mappings merge key by key, and an empty section changes nothing. Anything else in `top` replaces the base's."""
    merged = dict(base)
    for key, value in top.items():
        both = isinstance(base.get(key), dict) and isinstance(value, dict | None)
        merged[key] = merge(base[key], value or {}) if both else value
    return merged


def layered(*trees: Tree) -> Tree:
    """Merges configs in order. One that sets a budget, such as `train.steps`, replaces the budget below it."""
    merged: Tree = {}
    for tree in trees:
        train = tree.get("train")
        if isinstance(train, dict) and any(train.get(key) is not None for key in _BUDGETS):
            below = merged["train"] if isinstance(merged.get("train"), dict) else {}
            merged["train"] = {key: value for key, value in below.items() if key not in _BUDGETS}
        merged = merge(merged, tree)
    return merged


def with_presets(tree: Tree, *, faithful: bool = True) -> Tree:
    """Lays `tree` over the size and architecture that it names.

    An architecture's `particulars` are what its published model does beside the mixing: QK norm, gates, RoPE and
    key/value heads. They apply if `faithful`, except for those that `tree` sets in `model`.
    """
    tree = {"size": "cpu"} | ({} if "pattern" in tree else {"architecture": "full"}) | tree
    architecture = {} if tree.get("architecture") is None else preset("architecture", tree["architecture"])
    particulars = architecture.pop("particulars", {})
    if faithful and particulars:
        chosen = tree["model"] if isinstance(tree.get("model"), dict) else {}
        for name, values in particulars.items():
            architecture["mixers"][name] |= {key: value for key, value in values.items() if key not in chosen}
    size = preset("size", tree["size"])
    if pattern := architecture.get("pattern"):  # a preset's depth grows to hold every mixer; the user's doesn't
        size["model"]["depth"] = max(size["model"]["depth"], max(map(pattern.index, pattern)) + 1)
    return layered({"data": {}}, size, architecture, tree)
