"""The commands that read a run's results."""

import inspect
import logging
import math
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from raysample.cli.arguments import RunPath
from raysample.errors import InputError
from raysample.limits import MAX_TEMPERATURES

app = typer.Typer()

CvsOption = Annotated[
    list[str] | None, typer.Option("--cv", metavar="NAME", help="Keep this CV, and sum over the others.")
]
TemperaturesOption = Annotated[
    list[str] | None, typer.Option("--temperature", metavar="T", help="As in the config, or FROM:TO:STEP for thermo.")
]


class ExportKind(StrEnum):
    ENTROPY = "entropy"
    FREE_ENERGY = "free-energy"
    THERMO = "thermo"
    TRANSITION = "transition"
    OBSERVABLES = "observables"
    DIFFERENCE = "difference"
    CVS = "cvs"
    STATES = "states"
    BASINS = "basins"
    STRUCTURES = "structures"
    BIAS = "bias"
    HISTORY = "history"
    MINIMUM = "minimum"
    OVERLAPS = "overlaps"
    COUPLINGS = "couplings"
    FIELDS = "fields"


class ExportFormat(StrEnum):
    CSV = "csv"
    COLVARS = "colvars"
    PLUMED = "plumed"


def _parse_numbers(text: str, valid_counts: tuple[int, ...], usage: str) -> list[float]:
    from raysample.space.expressions import evaluate_constant

    try:
        numbers = [evaluate_constant(field) for field in text.split(":")]
    except InputError:
        numbers = []
    if len(numbers) not in valid_counts or not all(map(math.isfinite, numbers)):
        raise InputError(f"cannot read {text!r}; {usage}")
    return numbers


def _parse_temperatures(text: str) -> list[float]:
    numbers = _parse_numbers(text, (1, 3), "--temperature takes a number, or FROM:TO:STEP")
    first, last, step = numbers if len(numbers) == 3 else (numbers[0], numbers[0], 1.0)
    if not (step > 0 and 0 <= (last - first) / step < MAX_TEMPERATURES):
        raise InputError(f"--temperature {text}: a range must be ascending, in at most {MAX_TEMPERATURES:,} steps")
    return [round(first + step * index, 12) for index in range(int((last - first) / step + 1e-9) + 1)]


def _parse_region(text: str) -> dict[str, list[float]]:
    ranges = (field.partition("=") for field in text.split(","))
    return {
        name.strip(): _parse_numbers(bounds, (2,), "a region is CV=LOW:HIGH,CV=LOW:HIGH") for name, _, bounds in ranges
    }


def _load_result(run: str, kind: ExportKind, temperature: list[str] | None, **arguments: Any) -> Any:
    from raysample.api import open_run

    temperatures = [number for text in temperature or () for number in _parse_temperatures(text)]
    if len(temperatures) > 1 and kind != ExportKind.THERMO:
        raise InputError(f"export {kind} takes one temperature, not {len(temperatures)}")
    options: dict[str, Any] = {name: value for name, value in arguments.items() if value}
    options |= {"temperature": temperatures if kind == ExportKind.THERMO else temperatures[0]} if temperatures else {}
    method = getattr(open_run(run), kind.replace("-", "_"))
    if unused := options.keys() - inspect.signature(method).parameters.keys():
        raise InputError(f"export {kind} does not take --{unused.pop()}")
    dataset = method(**options)
    if dataset.attrs["doubts"]:
        logging.getLogger(__name__).warning(
            "not converged, so the errors may be too small: %s", dataset.attrs["doubts"]
        )
    return dataset


@app.command()
def export(
    run: RunPath,
    what: Annotated[ExportKind, typer.Argument(case_sensitive=False)],
    cv: CvsOption = None,
    temperature: TemperaturesOption = None,
    region: Annotated[str | None, typer.Option(metavar="CV=LOW:HIGH,...", help="For difference.")] = None,
    reference: Annotated[str | None, typer.Option(metavar="CV=LOW:HIGH,...", help="Default: the complement.")] = None,
    format: Annotated[ExportFormat, typer.Option(case_sensitive=False)] = ExportFormat.CSV,
    output: Annotated[
        Path | None, typer.Option(help="By default, standard output. For colvars, the prefix of .pmf, .grad, .count.")
    ] = None,
) -> None:
    """Write a result as a table, or a free energy as a grid for Colvars or PLUMED."""
    from raysample.analysis.grid_export import format_grid_files
    from raysample.formats.csv import format_csv

    if what == ExportKind.DIFFERENCE and not region:
        raise InputError("export difference needs a --region, such as x=0:1.5")
    if format != ExportFormat.CSV and what != ExportKind.FREE_ENERGY:
        raise InputError(f"--format {format} is for free-energy, not for {what}")
    regions = {"region": region and _parse_region(region), "reference": reference and _parse_region(reference)}
    dataset, path = _load_result(run, what, temperature, cv=cv, **regions), output or Path()
    if format == ExportFormat.CSV:
        files = {path: dataset.attrs["pdb"] if what == ExportKind.STRUCTURES else format_csv(dataset)}
    else:
        files = format_grid_files(dataset, format, path)
    if output is None:
        sys.stdout.write(next(iter(files.values())))
    else:
        for path, text in files.items():
            path.write_text(text, "utf-8")


@app.command()
def plot(
    run: RunPath,
    output: Annotated[Path, typer.Option(metavar="FILE", help="Ending in .png, .svg or .pdf.")],
    what: Annotated[
        ExportKind | None, typer.Argument(case_sensitive=False, help="By default, the main result.")
    ] = None,
    cv: CvsOption = None,
    temperature: TemperaturesOption = None,
    column: Annotated[str | None, typer.Option(metavar="NAME", help="Another column, such as error or count.")] = None,
    over_time: Annotated[bool, typer.Option("--over-time", help="The main surface at several times.")] = False,
) -> None:
    """Draw a result."""
    from raysample.api import open_run
    from raysample.plotting.figures import save_figure

    if over_time:
        if what or temperature or column:
            raise InputError("--over-time draws the main result, and takes only --cv")
        save_figure(open_run(run).plot_over_time(cv), output)
        return
    if what is None and (cv or temperature):
        raise InputError("name the result that --cv or --temperature is for, such as free-energy")
    if what == ExportKind.DIFFERENCE:
        raise InputError("a difference is one number; export it")
    save_figure((open_run(run) if what is None else _load_result(run, what, temperature, cv=cv)).plot(column), output)


@app.command()
def report(
    run: RunPath,
    output: Annotated[Path | None, typer.Option(metavar="FILE.html", help="By default, NAME-report.html.")] = None,
    plots: Annotated[Path | None, typer.Option(metavar="DIRECTORY", help="Also save each plot as PNG and SVG.")] = None,
) -> None:
    """Write one HTML file with the convergence summary, the plots and the config of a run, live or finished."""
    from raysample.api import open_run

    output = output or Path(f"{Path(run).resolve().name}-report.html")
    open_run(run).report(output, plots)
    print(output)
