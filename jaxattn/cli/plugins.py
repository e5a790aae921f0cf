"""`--plugin`: the only way that outside code is imported. A config or a run folder never asks for it."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Annotated

import typer

from jaxattn.errors import InputError, missing_path


def _import_all(plugins: list[str] | None) -> None:
    for plugin in plugins or []:
        path = Path(plugin).expanduser()
        if path.suffix == ".py":
            _import_file(plugin, path)
        else:
            _find_module(plugin, plugin, Path.cwd())
            importlib.import_module(plugin)


def _import_file(plugin: str, path: Path) -> None:
    if not path.is_file():
        raise missing_path("plugin", path)
    spec = _find_module(plugin, path.stem, path.resolve().parent)
    if Path(spec.origin or "").resolve() != path.resolve():
        raise InputError(f"plugin {plugin!r} has the name of another module, {spec.origin}; rename it")
    importlib.import_module(path.stem)


def _find_module(plugin: str, name: str, folder: Path) -> ModuleSpec:
    """Adds `folder` to Python's path, and finds the module that importing `name` would load."""
    sys.path.append(str(folder))  # last, so that a file there can't shadow a library
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        raise InputError(f"plugin {plugin!r} is neither a .py file nor a module that is here or installed")
    return spec


Plugins = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MODULE", callback=_import_all, help="A module or .py file with mixers, tasks or probes of your own."
    ),
]
