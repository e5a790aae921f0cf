"""Tells whether the code of a mixer, a task or a probe is still what a stored run was made with."""

import ast
import dis
import hashlib
import importlib.util
import inspect
import re
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Protocol

from jaxattn.config.run import RunConfig
from jaxattn.layers.mixer import MIXERS
from jaxattn.tasks import TASKS

_LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    Path(__file__).parents[1],
)


class Revised(Protocol):
    """A class that says which revision of its maths it has."""

    revision: ClassVar[int]


def code_versions(config: RunConfig) -> dict[str, str]:
    """Returns the version of each kind of mixer that the run uses, and of its task if that is a user's."""
    kinds = sorted({config.mixer(name).kind for name in config.pattern})
    versions = {kind: code_version(MIXERS[kind]) for kind in kinds}
    task = TASKS.get(config.data.source)
    if task and not _is_built_in(task):
        versions[f"the task {task.name}"] = code_version(task)
    return versions


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("jaxattn.")


def code_version(cls: type[Revised]) -> str:
    """Returns a built-in class's revision, or a digest of a user's class and of the code that it uses."""
    if _is_built_in(cls):
        return f"revision {cls.revision}"
    seen = set[Any]()
    # The plugin's own module counts even if it is installed. The revision is that of a built-in base class.
    parts = [str(cls.revision), *_describe_module(cls.__module__, seen, always=True), *_describe(cls, seen)]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _describe_module(name: str, seen: set[Any], always: bool = False) -> Iterator[str]:
    """Yields the text of a user's module, and of those that it imports. A script or a notebook holds much else."""
    try:
        spec = None if name in seen or name == "__main__" else importlib.util.find_spec(name)
    except (ImportError, ValueError):  # a name that was imported from a module, and isn't one itself
        return
    if spec is None or not (spec.origin or "").endswith(".py"):
        return
    if not always and any(Path(str(spec.origin)).is_relative_to(str(folder)) for folder in _LIBRARIES):
        return
    seen.add(name)
    text = importlib.util.decode_source(Path(str(spec.origin)).read_bytes())
    yield text
    for node in ast.walk(ast.parse(text)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        if isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
            names = [module, *(f"{module}.{each}" for each in names)]
        for imported in names:
            if imported.partition(".")[0] in sys.modules:  # looking for any other could run its package
                yield from _describe_module(
                    imported, seen, always and imported.startswith(f"{name.partition('.')[0]}.")
                )


def _describe(value: Any, seen: set[Any]) -> Iterator[str]:
    """Yields what a class or function does. One from a notebook has no file, so its bytecode stands in."""
    if isinstance(value, types.ModuleType):
        yield from _describe_module(value.__name__, seen)
    elif isinstance(value, types.CodeType):
        yield repr((value.co_code, value.co_names))
        yield from _describe(value.co_consts, seen)
    elif isinstance(value, property | staticmethod | classmethod):
        yield from _describe(getattr(value, "fget", None) or getattr(value, "__func__", None), seen)
    elif isinstance(value, dict):
        yield from _describe(list(value.items()), seen)
    elif isinstance(value, set | frozenset):
        yield from _describe(sorted(value, key=repr), seen)
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _describe(item, seen)
    elif not (inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))):
        yield re.sub(" at 0x[0-9a-f]+", "", repr(value))
    elif inspect.unwrap(value) not in seen:
        value = inspect.unwrap(value)
        seen.add(value)
        yield value.__qualname__
        if value.__module__ != "__main__" and getattr(sys.modules.get(value.__module__), "__file__", None):
            yield from _describe_module(value.__module__, seen)
        elif inspect.isclass(value):
            own = {
                name: each
                for name, each in vars(value).items()
                if callable(each) or not name.startswith(("__", "_abc", "_pytree"))
            }
            yield from _describe((value.__bases__, own), seen)
        else:
            used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
            enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
            yield from _describe((value.__code__, value.__defaults__, value.__kwdefaults__, used, enclosed), seen)


def _names(code: types.CodeType) -> list[str]:
    """Lists the globals that it and the functions inside it may use."""
    own = [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return own + [name for inner in code.co_consts if isinstance(inner, types.CodeType) for name in _names(inner)]
