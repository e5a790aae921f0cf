"""`--plugin`: the only way that outside code is imported. A config or a run folder never asks for it."""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Annotated

import typer

from jaxattn.errors import InputError, missing_path


def _import_all(plugins: list[str] | None) -> None:
    for plugin in plugins or []:
        path = Path(plugin).expanduser()
        is_file = path.suffix == ".py"
        if is_file and not path.is_file():
            raise missing_path("plugin", path)
        folder, name = (path.resolve().parent, path.stem) if is_file else (Path.cwd(), plugin)
        sys.path.append(str(folder))  # last, so that a file there can't shadow a library
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            spec = None
        if spec is None:
            raise InputError(f"plugin {plugin!r} is neither a .py file nor a module that is here or installed")
        if is_file and Path(spec.origin or "").resolve() != path.resolve():
            raise InputError(f"plugin {plugin!r} has the name of another module, {spec.origin}; rename it")
        importlib.import_module(name)


Plugins = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MODULE", callback=_import_all, help="A module or .py file with mixers, tasks or probes of your own."
    ),
]
