"""The words and numbers of a comparison, which the terminal and the report both show."""

from collections import Counter
from typing import Any

from jaxattn.training.config import RunConfig
from jaxattn.units import binary_bytes, count

Results = dict[str, Any]


def title(results: Results) -> str:
    budget = results["budget"]
    spent = f"{budget['flops']:.3g} FLOPs" if "flops" in budget else f"{budget['steps']:,} steps (so not equal FLOPs)"
    return f"{results['data']}, {spent} an arm, rows of {results['length']:,} tokens"


def ranking(results: Results) -> tuple[list[str], list[list[str]]]:
    """The table's header and rows, best first."""
    header = ["arm", "bits/byte", "parameters", "tokens", "FLOPs", "tokens/s", "cached", "read/token"]
    rows = [
        [
            run["name"],
            f"{run['bits_per_byte']:.3f}",
            f"{run['parameters']:,}",
            count(run["tokens"]),
            f"{run['flops']:.2e}",
            f"{run['tokens_per_second']:,.0f}",
            binary_bytes(run["cache_bytes"]),
            binary_bytes(run["decode_bytes_per_token"]),
        ]
        for run in results["runs"]
    ]
    return header, rows


def notes(results: Results) -> list[str]:
    return [
        "One seed and one learning rate an arm: a small gap may be noise.",
        f"Bits per byte are on held-out text, whose unigram entropy is {results['unigram_bits_per_byte']:.2f}.",
        f"Bytes cached, and read per decoded token, are for one sequence of {results['serving_length'] >> 10}K.",
    ]


def problems(results: Results) -> list[str]:
    return results["warnings"] + [f"{arm['name']} failed: {arm['error']}" for arm in results["failed"]]


def differences(results: Results) -> dict[str, list[str]]:
    """For each arm, its layers and whatever else it doesn't share with all the others."""
    configs = {run["name"]: RunConfig.parse(run["config"]) for run in results["runs"]}
    settings = {
        name: {mixer: config.mixer(mixer).model_dump() for mixer in config.pattern} for name, config in configs.items()
    }
    mixers = [values for arm in settings.values() for values in arm.values()]
    wholes = {name: config.model.model_dump() | config.train.model_dump() for name, config in configs.items()}
    of_mixers = {key for values in mixers for key in values}

    def varies(key: str, among: list[dict[str, Any]]) -> bool:
        return len({values[key] for values in among if key in values}) > 1

    found = {}
    for name, config in configs.items():
        lines = []
        for mixer, layers in Counter(config.layers).items():
            values, span = settings[name][mixer], config.mixer(mixer).span
            own = [key for key in values if key not in wholes[name] or varies(key, mixers) or (span and key == span[0])]
            listed = [f"{key}={values[key]}" for key in own if key != "kind" and values[key] is not None]
            lines.append(", ".join([f"{layers} x {values['kind']}", *listed]))
        rest = [key for key in wholes[name] if key not in of_mixers and varies(key, list(wholes.values()))]
        found[name] = lines + [f"{key}={wholes[name][key]}" for key in rest]
    return found
