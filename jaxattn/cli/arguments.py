"""The arguments and the output that several commands have. Only here are overrides `key=value` text."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxattn.config import presets
from jaxattn.errors import InputError
from jaxattn.runtime import terminal
from jaxattn.runtime.units import binary_bytes

StoredModel = Annotated[str, typer.Argument(metavar="MODEL", help="A run folder, or a Hugging Face name or folder.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As in size=25m train.seed=1.")]
Step = Annotated[int | None, typer.Option(metavar="N", help="An earlier checkpoint of a run.")]
Dtype = Annotated[str | None, typer.Option(help="Of the weights: bfloat16 or float32.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]
NoTune = Annotated[bool, typer.Option("--no-tune", help="On a GPU or TPU, don't check the kernels first.")]
ChipName = Annotated[str | None, typer.Option(help="A name such as h100, or GB,GB/s,TFLOP/s as in 80,3350,989.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the plan, with memory and hours; train nothing.")]
Chips = Annotated[int | None, typer.Option(help="With --dry-run, how many chips a run has.")]
Coordinator = Annotated[
    str | None,
    typer.Option(help="The first host's ADDRESS:PORT, or auto on Slurm and Cloud TPU.", rich_help_panel="Many hosts"),
]
Hosts = Annotated[int | None, typer.Option(help="How many there are.", rich_help_panel="Many hosts")]
Host = Annotated[int | None, typer.Option(help="Which this is, from 0.", rich_help_panel="Many hosts")]

# In these, a bracket or a brace starts a glob or a name, and no list.
_TEXT_KEYS = (
    ".source",
    ".validation",
    ".test",
    ".tokenizer",
    ".separator",
    ".cache_dir",
    ".continue_from",
    ".start_from",
)


def parse_overrides(words: Iterable[str] | None) -> list[presets.Tree]:
    """Returns a tree for each `key=value`, in order."""
    trees = []
    for word in words or ():
        key, equals, text = word.partition("=")
        if not equals or not all(key.split(".")):
            raise InputError(f"{word!r} is not an override; write key=value, as in train.steps=100")
        value = presets.parse_yaml(text, key) if _is_yaml(key, text) else text
        trees.append(presets.nested({key: value}))
    return trees


def _is_yaml(key: str, text: str) -> bool:
    """Says whether a value is a list, a mapping or null. A scalar stays text, so a path is never mistaken for YAML."""
    if text == "null":
        return True
    takes_text = key.endswith(_TEXT_KEYS) and not key.startswith("grid.")
    return text.startswith(("[", "{")) and not takes_text


def config_or_default(config: str, words: list[str] | None) -> tuple[str, list[presets.Tree]]:
    """Returns a command's config and overrides. If the config is left out, the first argument is an override."""
    if "=" in config and not Path(config).is_file():
        return "default", parse_overrides([config, *(words or [])])
    return config, parse_overrides(words)


def names_and_overrides(words: list[str]) -> tuple[list[str], list[presets.Tree]]:
    """Splits the arguments of a command that takes several models into their distinct names and the overrides."""
    names = [word for word in words if "=" not in word or Path(word).exists()]
    if not names:
        raise InputError("name at least one model")
    overrides = parse_overrides(word for word in words if word not in names)
    return list(dict.fromkeys(names)), overrides


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def show_numbers(result: dict[str, Any]) -> None:
    """Prints a table of a result's single numbers, and then those of its sources and its probes."""
    rows = []
    for name, value in result.items():
        if isinstance(value, int | float):
            rows.append([name, _number_text(name, value)])
    for source, scores in result.get("sources", {}).items():
        for name, value in scores.items():
            rows.append([f"{name} of {source}", _number_text(name, value)])
    for name, value in result.get("probes", {}).items():
        rows.append([name, "not finite" if value is None else f"{value:.5g}"])
    terminal.show_table(None, rows)


def _number_text(name: str, value: float) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    if "bytes" in name:
        return binary_bytes(value)
    return f"{value:,}"
