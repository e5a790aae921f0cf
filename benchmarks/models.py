"""Times a training step and a decoding step of each architecture over lengths: `python -m benchmarks.models`."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import typer
from flax import nnx
from matplotlib.figure import Figure

from benchmarks import baseline, timing
from jaxattn import presets
from jaxattn.ablation.plots import styles
from jaxattn.cache import Cache
from jaxattn.cli import terminal
from jaxattn.data.batches import Batch
from jaxattn.devices import Devices
from jaxattn.model import Model, Weights
from jaxattn.training.config import RunConfig, read_run_config
from jaxattn.training.step import Stepper

# The baseline's shape.
_SHAPE = (
    "model={width: 768, depth: 12, heads: 12, kv_heads: 12, head_dim: 64, mlp_width: 2048, window: 512, top_k: 512}",
    *("model.vocab_size=32768", "model.tie_embeddings=true", "train.packed=false"),
)
_BASELINE, _DECODING_BATCH = "plain JAX", 8
# For each architecture, the seconds at each length that it could run.
Curves = dict[str, dict[int, float]]


def training_seconds(config: RunConfig) -> float:
    devices = Devices(jax.devices()[:1])
    stepper, shape = Stepper(config, devices), (config.train.batch, config.train.length)
    inputs, targets = np.random.RandomState(0).randint(config.model.vocab_size or 0, size=(2, *shape), dtype=np.int32)
    batch = devices.shard(Batch(inputs, targets, np.zeros(shape, np.int32)), stepper.rows)
    step, state = stepper.compiled("train"), stepper.start(0)

    def advance() -> Any:
        nonlocal state
        state, metrics = step(state, batch, np.float32(1e-4))
        return metrics

    return timing.seconds(advance)


def decoding_seconds(config: RunConfig) -> float:
    """Of the token that fills the cache. Its entries are random, so that an indexer's choice is scattered."""
    model, length = Model(config.on_any_device(), rngs=nnx.Rngs(0)), config.train.length
    weights, tokens = model.weights(), jnp.zeros((_DECODING_BATCH, 1), jnp.int32)
    cache = model.init_cache(_DECODING_BATCH, length)
    layers = jax.tree.map(lambda x: jax.random.normal(jax.random.key(0), x.shape, x.dtype), cache.layers)
    cache = dataclasses.replace(cache, lengths=cache.lengths + length - 1, layers=layers)

    @functools.partial(jax.jit, donate_argnums=1)
    def step(weights: Weights, cache: Cache) -> tuple[Any, Cache]:
        logits, extended = model.with_weights(weights).extend(tokens, cache, last_only=True)
        return logits, dataclasses.replace(extended, lengths=cache.lengths)

    def advance() -> Any:
        nonlocal cache
        logits, cache = step(weights, cache)
        return logits

    return timing.seconds(advance)


def overtakes_at(own: dict[int, float], full: dict[int, float]) -> int | None:
    """The shortest length from which it stays faster. A length that full attention can't run counts as won."""
    lost = max((length for length in own if own[length] >= full.get(length, np.inf)), default=0)
    return min((length for length in own if length > lost), default=None) if full else None


def show(title: str, curves: Curves, lengths: list[int]) -> None:
    def row(name: str) -> list[str]:
        times = [f"{1e3 * curves[name][n]:,.2f}" if n in curves[name] else "-" for n in lengths]
        return [name, *times, str(overtakes_at(curves[name], curves["full"]) or "-")]

    terminal.show_table([f"{title}, ms", *map(str, lengths), "ahead of full from"], list(map(row, curves)))
    print()


def plot(path: Path, results: dict[str, Curves]) -> None:
    figure, looks = Figure(figsize=(12, 6), layout="constrained"), styles(list(results["Training step"]))
    for axes, (title, curves) in zip(figure.subplots(1, 2), results.items(), strict=True):
        for name, own in curves.items():
            both = [length for length in own if length in curves["full"]]
            axes.plot(both, [curves["full"][length] / own[length] for length in both], label=name, **looks[name])
        axes.set(title=title, xlabel="Tokens of context", ylabel="Full attention's time over this one's")
        axes.set_xscale("log", base=2)
        axes.grid(alpha=0.25)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    figure.suptitle(", ".join(f"{name} {value}" for name, value in timing.setting().items()))
    figure.savefig(path)


def main(
    overrides: Annotated[list[str] | None, typer.Argument(help="As in model.backend=mosaic_gpu.")] = None,
    architectures: Annotated[str, typer.Option(help="With commas.", show_default="all")] = "",
    lengths: str = "2048,8192,32768,131072",
    tokens: Annotated[int, typer.Option(min=1, help="In a training step, unless one row is longer.")] = 32768,
    out: Path = Path("runs/benchmarks/models.json"),
) -> None:
    names = dict.fromkeys(
        ["full", *(architectures.split(",") if architectures else presets.preset_names("architecture"))]
    )
    counts, rows = [int(length) for length in lengths.split(",")], []
    results: dict[str, Curves] = {"Training step": {}, "Decoding step": {}}

    def measure(title: str, name: str, length: int, seconds: Callable[[], float]) -> None:
        row: dict[str, Any] = {"step": title, "architecture": name, "length": length}
        curve = results[title].setdefault(name, {})
        try:
            row["seconds"] = curve[length] = seconds()
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # out of memory, or refused by a named backend
            row["problem"] = timing.first_line(error)
        terminal.tell(str(row), "dim")
        rows.append(row)
        timing.save(out, rows)

    for length in counts:
        batch = max(tokens // length, 1)
        settings = [*_SHAPE, f"train.length={length}", f"train.batch={batch}", f"train.remat={length > tokens}"]
        for name in names:
            config = read_run_config(name, settings + (overrides or []))
            if name == "full":
                plain = functools.partial(baseline.step_seconds, config.model, batch, length)
                measure("Training step", _BASELINE, length, plain)
            measure("Training step", name, length, functools.partial(training_seconds, config))
            measure("Decoding step", name, length, functools.partial(decoding_seconds, config))
    for title, curves in results.items():
        show(title, curves, counts)
    plot(out.with_suffix(".png"), results)


if __name__ == "__main__":
    typer.run(main)
