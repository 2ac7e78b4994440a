"""The command line. Each command imports its own dependencies, so that `--help` and `status` start quickly."""

import atexit
import gc
import logging
import os
import sys

import typer

from raysample.cli import results, runs
from raysample.errors import InputError, RaysampleError

app = typer.Typer(
    help="Densities of states and free-energy surfaces from many walkers that share one adaptive bias.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.add_typer(runs.app)
app.add_typer(results.app)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)  # the progress display replaces sys.stderr at run time


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Garbage collection during library imports, and again at exit, takes a fifth of a short run's time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    logging.getLogger("raysample").addHandler(_StderrHandler())
    logging.getLogger("raysample").setLevel(logging.INFO)
    try:
        app()
    except RaysampleError as error:
        print(f"raysample: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except MemoryError:
        print("raysample: out of memory; use fewer bins, walkers or actors", file=sys.stderr)
        sys.exit(1)
    except OSError as error:
        print(f"raysample: {error}", file=sys.stderr)
        sys.exit(InputError.exit_status if error.filename else 1)
