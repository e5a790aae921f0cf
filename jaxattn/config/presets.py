"""Reads configs: a size's preset, under an architecture's, under the user's file, under overrides."""

import copy
import functools
import io
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from jaxattn.config import migrate
from jaxattn.errors import InputError, missing_path, unknown

Tree = dict[str, Any]
# A preset's name, the path of a YAML file, or what such a file holds.
type Config = str | os.PathLike[str] | Mapping[str, Any]
# Nested, or with dotted keys. Several apply in order.
type Overrides = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the presets inside the package; a checkout has them beside it.
_PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
BUDGETS = ("steps", "tokens", "flops", "seconds")
_MOST_BYTES = 1 << 20
_MOST_VALUES = 100_000
_MOST_DEPTH = 32


def preset_names(kind: str) -> list[str]:
    return sorted(path.stem for path in (_PRESETS / f"{kind}s").glob("*.yaml"))


def preset(kind: str, name: object) -> Tree:
    if name not in preset_names(kind):
        raise unknown(kind, str(name), preset_names(kind))
    return read_yaml(_PRESETS / f"{kind}s" / f"{name}.yaml")


def names_a_file(config: str | os.PathLike[str]) -> bool:
    """Says whether it is a path. A bare word is a preset's name."""
    path = Path(config)
    return bool(path == config or path.suffix.lower() in (".yaml", ".yml") or path.parent.name or path.is_file())


def name_of(config: Config) -> str | None:
    if not isinstance(config, str | os.PathLike):
        return None
    return Path(config).stem if names_a_file(config) else str(config)


def user_tree(config: Config) -> Tree | None:
    """Returns what the user's file or dict holds, or None for a preset's name."""
    if isinstance(config, Mapping):
        return nested(config)
    if not isinstance(config, str | os.PathLike):
        raise InputError(f"a config must be a preset's name, a YAML file or a dict, not a {type(config).__name__}")
    if not names_a_file(config):
        return None
    path = Path(config).expanduser()
    is_of_a_run = path.name == "config.yaml" and path.with_name("run.json").is_file()
    return read_stored(path) if is_of_a_run else read_yaml(path)


def read_stored(path: Path) -> Tree:
    """Returns a run's config, in today's format."""
    return without_cache_dir(migrate.config(read_yaml(path)))


def without_cache_dir(stored: Tree) -> Tree:
    """Returns a stored config without its token cache, since it must not decide where this user's text goes."""
    data = stored.get("data")
    if not isinstance(data, dict):
        return stored
    earlier = [source | {"cache_dir": None} for source in data.get("earlier", [])]
    return stored | {"data": data | {"cache_dir": None, "earlier": earlier}}


def read_yaml(path: Path) -> Tree:
    if not path.exists():
        raise missing_path("config", path)
    if path.is_dir():
        raise InputError(f"config {str(path)!r} is a folder, not a YAML file")
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large for a config")
    tree = parse_yaml(data, str(path))
    if not isinstance(tree, dict | None):
        raise InputError(f"{path} must be a mapping of keys to values")
    return tree or {}


def to_yaml(tree: Tree) -> str:
    text = io.StringIO()
    yaml = YAML()
    yaml.width = sys.maxsize  # a folded line can lose or gain a space
    yaml.dump(_escaped(tree), text)
    return text.getvalue()


def _escaped(tree: Any) -> Any:
    """Puts unprintable text in double quotes, outside which Unicode's rarer line ends are read back as spaces."""
    if isinstance(tree, dict):
        return {_escaped(key): _escaped(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_escaped(value) for value in tree]
    return DoubleQuotedScalarString(tree) if isinstance(tree, str) and not tree.isprintable() else tree


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return copy.deepcopy(_parsed(text))
    except ReaderError as error:
        line = (text if isinstance(text, bytes) else text.encode(errors="replace"))[: error.position].count(b"\n") + 1
        raise InputError(f"{source}, line {line}: {error.reason}; save it as UTF-8 text") from None
    except DuplicateKeyError as error:
        problem = error.problem.partition(" with value")[0]
        raise InputError(f"{source}, line {error.problem_mark.line + 1}: {problem}; keep one") from None
    except (YAMLError, ValueError, TypeError, KeyError) as error:  # the others come from values such as 2025-13-01
        mark = getattr(error, "problem_mark", None)
        words = filter(None, [getattr(error, "context", None), getattr(error, "problem", error)])
        problem = " ".join(", ".join(map(str, words)).split())
        raise InputError(f"{source}{f', line {mark.line + 1}' if mark else ''}: {problem}") from None


@functools.lru_cache(maxsize=1024)  # parsing takes 20 ms, and a comparison reads each run's config many times
def _parsed(text: str | bytes) -> Any:
    _check_size(text)
    return YAML(typ="safe", pure=True).load(text)


def _check_size(text: str | bytes) -> None:
    """Counts values as if each alias were written out, before anything is built."""
    count = 0
    anchored = {}
    inside = []
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            inside.append((event.anchor, count))
            anchored[event.anchor] = _MOST_VALUES  # until it ends: one that holds itself is endless
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = inside.pop()
            anchored[anchor] = count - before
        if isinstance(event, events.NodeEvent):
            count += anchored.get(event.anchor, 1) if isinstance(event, events.AliasEvent) else 1
        if count > _MOST_VALUES or len(inside) > _MOST_DEPTH:
            problem = f"over {_MOST_VALUES:,} values with its aliases written out, or over {_MOST_DEPTH} levels"
            raise MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def in_order(overrides: Overrides) -> list[Tree]:
    """Returns a tree for each key of the overrides."""
    mappings: Any = overrides if isinstance(overrides, list | tuple) else [overrides or {}]
    if not all(isinstance(mapping, Mapping) for mapping in mappings):
        raise InputError(f"overrides can't be {overrides!r}; give a dict, as in {{'train.steps': 100}}")
    return [nested({key: value}) for mapping in mappings for key, value in mapping.items()]


def merged(overrides: Overrides) -> Tree:
    return functools.reduce(merge, in_order(overrides), {})


def nested(mapping: Mapping[str, Any]) -> Tree:
    """Returns a copy, in which a key such as `train.steps` is a key within a section."""
    tree: Tree = {}
    for key, value in mapping.items():
        for part in reversed(str(key).split(".")):
            value = {part: value}
        tree = merge(tree, _plain(value))
    return tree


def _plain(value: Any, depth: int = 0) -> Any:
    """Returns a copy with only the types that YAML gives: no paths, tuples or NumPy numbers."""
    if depth > _MOST_DEPTH:
        raise InputError(f"a config can't have over {_MOST_DEPTH} levels")
    if isinstance(value, Mapping):
        return {key: _plain(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(each, depth + 1) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def leaves(tree: Tree, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    """Yields each value that is no mapping, with the keys that lead to it."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, (*path, key))
        else:
            yield (*path, key), value


def dotted(tree: Tree) -> Iterator[tuple[str, Any]]:
    for path, value in leaves(tree):
        yield ".".join(map(str, path)), value


def section(tree: Tree, key: str) -> Tree:
    """Returns that section of a config that has not been validated, or an empty one."""
    return tree[key] if isinstance(tree.get(key), dict) else {}


def merge(base: Tree, top: Tree) -> Tree:
    """Merges mappings key by key. An empty section changes nothing, and anything else in `top` replaces the base's.

    The keys 0, 1 and so on change the items of a list, as in `stages.1.share`.
    """
    merged = dict(base)
    for key, value in top.items():
        if isinstance(base.get(key), list) and _is_numbered(value):
            merged[key] = _merge_items(key, base[key], value)
        elif isinstance(base.get(key), dict) and isinstance(value, dict | None):
            merged[key] = merge(base[key], value or {})
        else:
            merged[key] = value
    return merged


def _is_numbered(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(str(key).isdigit() for key in value)


def _merge_items(key: str, items: list, changes: Tree) -> list:
    by_number = {str(number): item for number, item in enumerate(items)}
    by_number = merge(by_number, {str(number): change for number, change in changes.items()})
    numbers = [str(number) for number in range(len(by_number))]
    missing = set(numbers) - by_number.keys()
    if missing:
        raise InputError(f"{key} has no item {min(missing)}; its items count from 0")
    return [by_number[number] for number in numbers]


def sets_a_budget(tree: Tree) -> bool:
    return any(section(tree, "train").get(key) not in (None, "none") for key in BUDGETS)


def layered(*trees: Tree) -> Tree:
    """Merges configs in order. One that sets a budget, such as `train.steps`, replaces the budget below it."""
    merged: Tree = {}
    for tree in trees:
        if sets_a_budget(tree):
            merged["train"] = {key: value for key, value in section(merged, "train").items() if key not in BUDGETS}
        merged = merge(merged, tree)
    return merged


def with_presets(tree: Tree, *, faithful: bool = True) -> Tree:
    """Lays `tree` over the size and architecture that it names.

    An architecture's `particulars` are what its published model does beside the mixing: QK norm, gates, RoPE and
    key/value heads. They apply if `faithful`, except for those that `tree` sets in `model`.
    """
    if "pattern" not in tree:
        tree = {"architecture": "full"} | tree
    tree = {"size": "cpu"} | tree
    architecture = {} if tree.get("architecture") in (None, "none") else preset("architecture", tree["architecture"])
    particulars = architecture.pop("particulars", {})
    if faithful and particulars:
        chosen = section(tree, "model")
        architecture["model"] = particulars.pop("model", {})
        for name, values in particulars.items():
            architecture["mixers"][name] |= {key: value for key, value in values.items() if key not in chosen}
    size = preset("size", tree["size"])
    pattern = architecture.get("pattern")
    if pattern:  # a preset's depth grows to hold every mixer; the user's doesn't
        size["model"]["depth"] = max(size["model"]["depth"], max(map(pattern.index, pattern)) + 1)
    return layered({"data": {}}, size, architecture, tree)


def recipe() -> Tree:
    """Returns what every comparison trains with, unless its config says otherwise."""
    return read_yaml(_PRESETS / "recipe.yaml")
