"""Brings what earlier releases stored into today's form as it is read. No other module knows an old format.

| Format of a run | What it lacks |
|---|---|
| 1 | stages, separate validation and test text, and `data.separator` |
| 2 | digests of the mixers' code, the starting weights and a custom optimiser's schedule; the type of `dtype=auto` |

A comparison from before `study.json` kept each run's code in `mixers.json`, and the number of its recipe in `arm.json`.
A retrofit once named a converted layer after what it had been.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxattn.errors import InputError
from jaxattn.runtime.files import AnyPath, read_json

# `jaxattn --help` imports this module and must not wait for JAX, so the layers are imported where they are used.
if TYPE_CHECKING:
    from jaxattn.config.run import RunConfig
    from jaxattn.config.spec import RunSpec
    from jaxattn.layers.mixer import Mixer

Tree = dict[str, Any]

# A comparison writes this file into the folder of each of its runs.
ARM_INFO = "arm.json"
_CODE = "mixers.json"
# The keys under which a retrofit's `settings.json` has the mixers, and the digest of the weights that it converts.
NEW_LAYERS = "the new layers"
MODEL_DIGEST = "the model's digest"


def config(stored: Tree) -> Tree:
    """Returns a run's `config.yaml`."""
    data = stored.get("data")
    if not isinstance(data, dict) or "separator" in data:
        return stored
    held_out = data.get("validation") or data.get("test")  # in format 1, one source served as both
    data = data | {"validation": held_out, "test": held_out}
    if data.get("text_field") == "text":
        data["text_field"] = None
    return stored | {"data": data}


def held_out_sources(stored: tuple[str | None, str | None], asked: tuple[str | None, str | None]) -> Tree:
    """Returns the `data` keys that let a run go on whose one held-out source serves as validation and as test text."""
    stored_validation, stored_test = stored
    validation, test = asked
    if stored_validation and stored_validation == stored_test and (validation is None) != (test is None):
        return {"validation": validation or test, "test": validation or test}
    return {}


def run_record(stored: Tree, folder: AnyPath, read_config: Callable[[], Tree]) -> Tree:
    """Returns a run's `run.json`. Its `format_version` stays what it was."""
    if stored.get("plan", {}).get("steps"):
        stored = {"end_tokens": ""} | stored  # no run trained on any before they were recorded
    if stored["format_version"] >= 3:
        return stored
    record: Tree = {"scoring": "", "probes": {}} | stored
    tree = read_config()
    train = tree["train"]
    if record["plan"]["steps"]:
        record.setdefault("starts", "documents")
    else:  # a retrofit that trained no step read no sequence
        record["starts"] = None
    if (folder / _CODE).exists():
        record["code"] = _code_versions(read_json(folder / _CODE))
    record["dtype"] = _dtype(tree["model"]["dtype"], record.get("devices"))
    record["start"] = _start(train, is_a_retrofit=(folder / "warm-up").exists())
    # Format 1 didn't record what the model had trained on before, and format 2 did only if there was any.
    record["data"] = {"earlier": None if stored["format_version"] == 1 else ""} | record["data"]
    if "stages" not in record["plan"]:
        record["plan"] = _with_one_stage(record["plan"], train, record["data"]["train"])
    return record


def _dtype(asked: str, devices: str | None) -> str | None:
    """Returns the type that a run computed in. `auto` was bfloat16 on every accelerator."""
    if asked != "auto":
        return asked
    if not devices:
        return None
    return "float32" if devices.endswith(" cpu") else "bfloat16"


def _start(train: Tree, is_a_retrofit: bool) -> dict[str, None]:
    """Says how the run started. Which weights it started from was not recorded."""
    if train.get("continue_from"):
        return {"continued": None}
    if train.get("start_from") or is_a_retrofit:
        return {"fine-tuned": None}
    return {}


def _with_one_stage(plan: Tree, train: Tree, training_text: str) -> Tree:
    stage = {
        "begin": 0,
        "end": plan["steps"],
        "last_tokens": plan["last_tokens"],
        "batch": train["batch"],
        "drawn": {},
        "shares": {f"{training_text}/{train['length']}": 1},
    }
    return plan | {"stages": [stage]}


def _code_versions(stored: dict[str, str]) -> dict[str, str]:
    """Returns each mixer's version. A built-in layer that has a digest, not a revision, was at its first revision."""
    versions = dict(stored)
    for kind, version in stored.items():
        if _is_built_in(kind) and not version.startswith("revision"):
            versions[kind] = "revision 1"
    return versions


def outdated_training(format_version: int, stored: Tree, build_mixers: Callable[[], list["Mixer"]]) -> tuple[str, ...]:
    """Lists what this release would train otherwise than the stored run's did, so that it can't go on as it was.

    Up to format 2, Muon took only the kernels of `nnx.Linear`, and all with two axes or more took weight decay unless
    a mixer's `no_decay` named them. That comes to the same for the built-in layers.
    """
    from flax import nnx

    from jaxattn.layers.roles import ParamRole, describe_parameters, dotted

    optimizer = stored["train"]["optimizer"]
    kinds = {mixer["kind"] for mixer in stored["mixers"].values()}
    if format_version >= 3 or optimizer not in ("adamw", "muon") or all(map(_is_built_in, kinds)):
        return ()
    outdated = set()
    for mixer in build_mixers():
        kernels = {dotted((*path, "kernel")) for path, part in nnx.iter_modules(mixer) if isinstance(part, nnx.Linear)}
        exempt = tuple(f"{attribute}." for attribute in mixer.no_decay)
        for name, parameter in describe_parameters(mixer).items():
            decayed = len(parameter.shape) > 1 and not f"{name}.".startswith(exempt)
            decays = ParamRole.NO_DECAY not in parameter.role
            had_muon = decayed and name in kernels
            has_muon = decays and ParamRole.MATRIX in parameter.role and ParamRole.ADAMW not in parameter.role
            if decayed != decays or (optimizer == "muon" and had_muon != has_muon):
                outdated.add(f"the role of {type(mixer).__name__}.{name}")
    return tuple(sorted(outdated))


def _is_built_in(kind: str) -> bool:
    from jaxattn.layers.mixer import MIXERS

    return kind in MIXERS and MIXERS[kind].__module__.startswith("jaxattn.")


def may_be_any_model(spec: "RunSpec") -> bool:
    """Says whether a run's folder lacks the version of its plugin, or the weights that it was fine-tuned from."""
    kinds = {spec.config.mixer(name).kind for name in spec.config.pattern}
    lacks_code = spec.digests.code is None and not all(map(_is_built_in, kinds))
    return lacks_code or None in (spec.digests.start or {}).values()


def with_stored_names(converted: "RunConfig", stored: "RunConfig | None") -> "RunConfig":
    """Returns a retrofit's config with the names that its folder has for the same layers, so that it can resume."""
    if stored is None or stored.model.depth != converted.model.depth:
        return converted
    pairs = set(zip(converted.layers, stored.layers, strict=True))
    is_one_to_one = len(pairs) == len(converted.mixers) == len(set(stored.layers))
    if not is_one_to_one or any(converted.mixer(new).kind != stored.mixer(old).kind for new, old in pairs):
        return converted
    return converted.replace(mixers=_renamed(converted.mixers, dict(pairs)), pattern=stored.pattern)


def warm_up_settings(stored: Tree, converted: "RunConfig", model_digest: str | None) -> Tree:
    """Returns a retrofit's `settings.json`. Its layers get today's names, and the keys that they have gained since.

    One that has only the model's checksums is taken to be of the model with this digest.
    """
    stored = {MODEL_DIGEST: model_digest} | stored
    mixers = stored.get(NEW_LAYERS, {})
    if len(mixers) != len(converted.mixers):
        return stored
    new_names = dict(zip(mixers, converted.mixers, strict=True))  # both are in the order of their first layers
    try:
        as_of_today = converted.replace(mixers=_renamed(mixers, new_names))
    except InputError:  # they are other layers, which the retrofit then says
        return stored
    return stored | {NEW_LAYERS: as_of_today.model_dump()["mixers"]}


def _renamed(mixers: dict[str, Tree], new_names: dict[str, str]) -> dict[str, Tree]:
    from jaxattn.config.mixers import owner_names

    renamed = {}
    for name, keys in mixers.items():
        owners = {f"{part}_from": new_names.get(owner, owner) for part, owner in owner_names(keys).items()}
        renamed[new_names[name]] = keys | owners
    return renamed


def advice_on_changed_data(reading_version: int) -> str:
    """Returns what to add when a stored run's tokens are not those that its text gives now."""
    if reading_version > 1:
        return ""
    return (
        "; unless the text has changed, it is read otherwise now, as are a folder of splits (FOLDER@all reads it as "
        "before), JSON that wraps its records, and text that spells special tokens: see CHANGELOG.md"
    )


def is_of_a_comparison(run: AnyPath) -> bool:
    """Says whether a comparison of any release made the run in that folder."""
    return (run / ARM_INFO).exists() or (run / _CODE).exists()


def has_the_first_recipe(run: Path) -> bool:
    """Says whether a comparison trained this run with AdamW and no Canon layers, which no preset describes now."""
    if not (run / _CODE).exists():
        return False
    arm = run / ARM_INFO
    return not arm.exists() or read_json(arm).get("protocol") == 1


# The figures and tables that each command wrote, before a folder had a list of them.
_UNLISTED_NAMES = {
    "report": r"table|(\d+-)?(each-arms-gap-.*|the-sweep-of-.*|loss-by-position|attention-to-a-.*|.*-against-.*)",
    "eval": r"loss-by-position|attention-kept|first-token|sink-heads|attention-map(-\d+)?",
    "cost": r"cache-bytes|total-bytes-per-token|train-flops-per-token",
}
# Matplotlib dates a figure unless it is told not to, as we did. A table without a ranking was empty.
_UNLISTED_CONTENT = {
    ".svg": rb"(?!.*<dc:date>).*<dc:title>Matplotlib v",
    ".pdf": rb"(?!.*/CreationDate).*/Creator \(Matplotlib v",
    ".tex": rb"\Z|\\begin\{table\}.*\narm & [^\n]* & cached & read/token",
    ".md": rb"\Z|.*\n\| arm \| [^\n]* \| cached \| read/token",
}


def looks_like_a_file_of(command: str, path: Path) -> bool:
    """Says whether a figure or a table has a name and a form that the command of an earlier release gave its own."""
    if path.suffix not in _UNLISTED_CONTENT or not re.fullmatch(_UNLISTED_NAMES[command], path.stem):
        return False
    return re.match(_UNLISTED_CONTENT[path.suffix], path.read_bytes(), re.DOTALL) is not None


def has_a_report(folder: Path) -> bool:
    """Says whether any release wrote the folder's `report.html`. A copy of a folder may lack its hidden files."""
    page = folder / "report.html"
    return page.is_file() and b"<title>jaxattn: " in page.read_bytes()
