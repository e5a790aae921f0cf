"""The `jaxattn` command. Each subcommand calls one public function, imported only then, so `--help` needs no JAX."""

import atexit
import gc
import sys
from collections.abc import Sequence

import typer

from jaxattn.cli import ablate, cost, evaluate, export, generate, prepare, report, retrofit, train, tune
from jaxattn.errors import InputError, RunError, is_out_of_memory
from jaxattn.runtime import terminal

app = typer.Typer(
    help="Train attention architectures, and compare them at equal compute.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command()(ablate.ablate)
app.command()(train.train)
app.command()(prepare.prepare)
app.command()(report.report)
app.command("eval")(evaluate.evaluate)
app.command()(generate.generate)
app.command()(retrofit.retrofit)
app.command()(export.export)
app.command()(cost.cost)
app.command()(tune.tune)


def _report_unless_an_echo(failure: "sys.UnraisableHookArgs") -> None:
    """Drops the error that each of the storage library's threads reports after a failed save, drowning the real one."""
    # asyncio raises a plain RuntimeError, so only its text tells it apart.
    if str(failure.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(failure)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command, and exits with status 2 if its input is wrong, or 1 if it fails."""
    sys.unraisablehook = _report_unless_an_echo
    # Otherwise Python spends a second on its way out, searching all that was imported and traced for garbage.
    atexit.register(gc.freeze)
    try:
        app(arguments, prog_name="jaxattn")
    except (InputError, RunError, OSError) as error:
        terminal.tell(f"error: {error}", "red")
        raise SystemExit(2 if isinstance(error, InputError) else 1) from None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        terminal.tell("error: out of memory; lower the batch or the length", "red")
        raise SystemExit(1) from None
