"""The commands that start, monitor and control a run."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from raysample.cli.arguments import RunPath
from raysample.errors import Interrupted
from raysample.progress import ProgressDisplay, format_summary

app = typer.Typer()

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key; KEY= removes it.")
]
Actors = Annotated[int | None, typer.Option(help="Walker actors. By default, one for each CPU.")]
Device = Annotated[str | None, typer.Option(metavar="cpu|cuda", help="Where the walkers run.")]
Address = Annotated[str | None, typer.Option(help="Join the Ray cluster at HOST:PORT, as RAY_ADDRESS does.")]
Local = Annotated[bool, typer.Option("--local", help="Run on threads, without Ray.")]
MetricsPort = Annotated[
    int | None, typer.Option(metavar="PORT", help="Serve a live page and Prometheus metrics. 0 selects a free port.")
]
MetricsHost = Annotated[
    str | None, typer.Option(metavar="HOST", help="Bind address, with no authentication. By default, loopback.")
]


@app.command()
def init(example: Annotated[str | None, typer.Argument()] = None) -> None:
    """List the examples, or copy one with its files into the current directory."""
    from raysample.examples import copy_example, list_examples

    if example is None:
        print("\n".join(f"{name:<19}{description}" for name, description in list_examples().items()))
    else:
        print("\n".join(map(str, copy_example(example, Path()))))


@app.command()
def check(config: ConfigPath, overrides: Overrides = None) -> None:
    """Validate a config, and print a summary of the run that it specifies."""
    from raysample.api import build_run_spec, create_initial_checkpoint
    from raysample.config.settings import Config

    run_spec = build_run_spec(Config.load(config, overrides or ()))
    create_initial_checkpoint(run_spec, config.parent)
    print(run_spec.format_summary())


def _execute_run(start: Callable[..., Any], overrides: list[str] | None, device: str | None, **options: Any) -> None:
    all_overrides = [*(overrides or ()), *([f"run.device={device}"] if device else ())]
    try:
        with ProgressDisplay() as progress:
            finished_run = start(overrides=all_overrides, observer=progress, **options)
    except Interrupted as interruption:
        print(f"raysample: {interruption}", file=sys.stderr)
        raise typer.Exit(interruption.exit_status) from None
    print(f"{'run':<14}{finished_run.location}\n{format_summary(finished_run.status())}")


@app.command()
def run(
    config: ConfigPath,
    out: Annotated[
        str | None, typer.Option(metavar="RUN", help="A new directory or s3:// URL. By default, in runs/.")
    ] = None,
    overrides: Overrides = None,
    actors: Actors = None,
    device: Device = None,
    address: Address = None,
    local: Local = False,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = None,
) -> None:
    """Sample until a stop rule holds."""
    from raysample import api

    endpoint = {"metrics_port": metrics_port, "metrics_host": metrics_host}
    _execute_run(
        api.run, overrides, device, config=config, out=out, actors=actors, address=address, local=local, **endpoint
    )


@app.command()
def resume(
    run: RunPath,
    overrides: Overrides = None,
    actors: Actors = None,
    device: Device = None,
    address: Address = None,
    local: Local = False,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = None,
) -> None:
    """Continue from the last checkpoint, with any number of actors or a larger budget."""
    from raysample import api

    endpoint = {"metrics_port": metrics_port, "metrics_host": metrics_host}
    _execute_run(api.resume, overrides, device, location=run, actors=actors, address=address, local=local, **endpoint)


@app.command()
def status(
    run: RunPath,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Update the status until the run ends.")] = False,
) -> None:
    """Print the status of a live or finished run."""
    from raysample.storage.runs import RunStore

    store = RunStore(run)
    run_status = store.read_status()
    if watch and sys.stderr.isatty():
        from raysample.monitoring import terminal

        run_status = terminal.watch_run(store)
    elif watch:
        with ProgressDisplay() as progress:
            while (run_status := store.read_status())["state"] == "running":
                progress(run_status)
                time.sleep(1)
    print(json.dumps(run_status) if as_json else format_summary(run_status))


@app.command()
def scale(run: RunPath, actors: Annotated[int, typer.Argument(metavar="N")]) -> None:
    """Change the number of walker actors of a live run."""
    from raysample.storage.runs import RunStore

    RunStore(run).scale_actors(actors)
    print(f"asked for {actors} actors")


@app.command()
def stop(run: RunPath) -> None:
    """Checkpoint and end a live run."""
    from raysample.storage.runs import RunStore

    print(format_summary(RunStore(run).stop_run()))


@app.command(context_settings={"ignore_unknown_options": True})
def node(host: str, options: Annotated[list[str] | None, typer.Argument(help="For `ray start`.")] = None) -> None:
    """Start a node of a Ray cluster at HOST's address, with no connection outside the cluster."""
    from raysample.service.hosts.ray import start_node

    start_node(host, *options or ())
