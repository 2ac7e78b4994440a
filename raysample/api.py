"""The Python interface."""

from __future__ import annotations  # `inspect.signature` must not evaluate the names under TYPE_CHECKING

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raysample.config.precision import select_precision
from raysample.config.run_spec import RunSpec
from raysample.config.settings import Config, merge_overrides
from raysample.errors import InputError
from raysample.service.driver import Driver, Observer, check_device, create_initial_status
from raysample.service.hosts.base import count_local_cpus
from raysample.service.hosts.ray import check_ray_address
from raysample.storage.checkpoint import Checkpoint
from raysample.storage.runs import RunStore

if TYPE_CHECKING:
    import xarray
    from numpy.typing import ArrayLike

    from raysample.analysis.regions import Region
    from raysample.analysis.results import CvNames, Results
    from raysample.arrays import Array
    from raysample.monitoring.endpoint import MonitoringServer
    from raysample.plotting.figures import Figure

Location = str | os.PathLike[str]
LOOPBACK_ADDRESS = "127.0.0.1"


class Run:
    """A stored run, finished or live. Each export reads its newest checkpoint; docs/results.md describes them."""

    def __init__(self, location: Location) -> None:
        self._store = RunStore(location)
        self._store.require_run()
        self.location = self._store.location
        self._cached_results: tuple[list[str], Results] | None = None

    def __repr__(self) -> str:
        return f"Run({self.location!r})"

    def status(self) -> dict[str, Any]:
        return self._store.read_status()

    def stop(self) -> None:
        """Checkpoint and stop a live run. Blocks until it has stopped."""
        self._store.stop_run()

    def scale(self, actors: int) -> None:
        """Change the number of walker actors of a live run."""
        self._store.scale_actors(actors)

    def _load_results(self) -> Results:
        from raysample.analysis.results import Results
        from raysample.plotting.accessor import register_plot

        register_plot()
        names = self._store.list_checkpoints()
        if self._cached_results is None or self._cached_results[0] != names:
            self._cached_results = names, Results(self._store.load_checkpoint(with_server=False))
        return self._cached_results[1]

    def result(self) -> xarray.Dataset:
        """Return the main result, which is stored in `result.zarr`."""
        return self._load_results().get_main_result()

    def plot(self, column: str | None = None) -> Figure:
        """Plot the main result. Every exported dataset also has a `plot` method."""
        from raysample.plotting.charts import create_main_panels
        from raysample.plotting.figures import create_figure

        return create_figure(create_main_panels(self._load_results(), column))

    def plot_over_time(self, cv: CvNames = None) -> Figure:
        """Plot the entropy or free energy at several times. If `cv` is given, marginalize over the other CVs."""
        from raysample.plotting.charts import Charts
        from raysample.plotting.figures import create_figure

        return create_figure(
            Charts(self._store.load_checkpoint(with_server=False)).create_history_panels(
                [cv] if isinstance(cv, str) else cv or ()
            )
        )

    def report(self, output: Location, plots: Location | None = None) -> None:
        """Write an HTML report to `output`, and each plot as PNG and SVG to the directory `plots`."""
        from raysample.monitoring.report import render_report, save_plots

        checkpoint = self._store.load_checkpoint(with_server=False)
        Path(output).write_text(render_report(self.location, checkpoint), "utf-8")
        if plots is not None:
            save_plots(checkpoint, Path(plots))

    def save_grid(self, output: Location, format: str, cv: CvNames = None, temperature: float | None = None) -> None:
        """Write the free energy in `format` "plumed" or "colvars". Colvars has three files, with prefix `output`."""
        from raysample.analysis.grid_export import format_grid_files

        for path, text in format_grid_files(self.free_energy(cv, temperature), format, Path(output)).items():
            path.write_text(text, "utf-8")

    def entropy(self, cv: CvNames = None) -> xarray.Dataset:
        return self._load_results().entropy(cv)

    def free_energy(self, cv: CvNames = None, temperature: float | None = None) -> xarray.Dataset:
        return self._load_results().free_energy(cv, temperature)

    def free_energy_at(self, points: ArrayLike, temperature: float | None = None) -> Array:
        return self._load_results().free_energy_at(points, temperature)

    def difference(
        self, region: Region, reference: Region | None = None, temperature: float | None = None
    ) -> xarray.Dataset:
        return self._load_results().difference(region, reference, temperature)

    def thermo(self, temperature: ArrayLike | None = None) -> xarray.Dataset:
        return self._load_results().thermo(temperature)

    def transition(self) -> xarray.Dataset:
        return self._load_results().transition()

    def observables(self, temperature: float | None = None) -> xarray.Dataset:
        return self._load_results().observables(temperature)

    def cvs(self, cv: CvNames = None) -> xarray.Dataset:
        return self._load_results().cvs(cv)

    def bias(self) -> xarray.Dataset:
        return self._load_results().bias()

    def states(self) -> xarray.Dataset:
        return self._load_results().states()

    def basins(self) -> xarray.Dataset:
        return self._load_results().basins()

    def structures(self) -> xarray.Dataset:
        return self._load_results().structures()

    def minimum(self) -> xarray.Dataset:
        return self._load_results().get_stored_table("minimum")

    def overlaps(self) -> xarray.Dataset:
        return self._load_results().get_stored_table("overlaps")

    def couplings(self) -> xarray.Dataset:
        return self._load_results().get_stored_table("couplings")

    def fields(self) -> xarray.Dataset:
        return self._load_results().get_stored_table("fields")

    def history(self) -> xarray.Dataset:
        return self._load_results().history()


def open_run(location: Location) -> Run:
    return Run(location)


def _resolve_address(local: bool, address: str | None) -> str | None:
    if local and address:
        raise InputError(f"--local and --address={address} are mutually exclusive; remove one of them")
    address = None if local else address or os.environ.get("RAY_ADDRESS")
    if not address or address == "local":
        return None
    check_ray_address(address)
    return address


def _apply_actor_count(config: Config, actor_count: int | None) -> Config:
    if actor_count is None and config.run.actors is None and config.run.deterministic:  # results depend on the count
        actor_count = max(count_local_cpus() // config.run.threads, 1)
    return config if actor_count is None else config.apply_overrides([f"run.actors={actor_count}"])


def _find_unused_directory(stem: str) -> Path:
    candidates = (Path("runs", stem if number == 1 else f"{stem}-{number}") for number in count(1))
    return next(path for path in candidates if not path.exists())


def _create_monitoring_server(host: str | None, port: int | None) -> AbstractContextManager[MonitoringServer | None]:
    if port is None:
        if host:
            raise InputError(f"--metrics-host={host} requires --metrics-port")
        return nullcontext()
    from raysample.monitoring.endpoint import MonitoringServer

    return MonitoringServer(host or LOOPBACK_ADDRESS, port)


def build_run_spec(config: Config) -> RunSpec:
    """Build the `RunSpec` of a new run. Its config records the selected precision for actors and resumed runs."""
    run_spec = RunSpec(config)
    precision = select_precision(run_spec)
    return (
        run_spec
        if precision == config.run.precision
        else RunSpec(config.apply_overrides([f"run.precision={precision}"]))
    )


def create_initial_checkpoint(run_spec: RunSpec, config_directory: Path) -> Checkpoint:
    """`run.start_from` is resolved relative to `config_directory`."""
    config = run_spec.config
    run_spec.model.check_new_run(run_spec.variables, config.observables)
    run_spec.model.verify_energy()
    checkpoint = Checkpoint(config.resolve_defaults(), config.files, create_initial_status(config))
    if config.run.start_from:
        from raysample.service.initial_bias import create_warm_start_state

        checkpoint.server_state = create_warm_start_state(run_spec, config.run.start_from, config_directory)
    return checkpoint


def run(
    config: Location | Mapping[str, Any] | Config,
    out: Location | None = None,
    *,
    local: bool = False,
    address: str | None = None,
    actors: int | None = None,
    overrides: Iterable[str] = (),
    observer: Observer | None = None,
    metrics_port: int | None = None,
    metrics_host: str | None = None,
) -> Run:
    """Sample until a stop rule is met. `overrides` are KEY=VALUE strings; `observer` receives each status update."""
    path = Path(config if isinstance(config, str | os.PathLike) else "run")
    if isinstance(config, Config):
        config = config.apply_overrides(overrides)
    elif isinstance(config, Mapping):
        config = Config.from_dict(merge_overrides(config, overrides))
    else:
        config = Config.load(config, overrides)
    run_spec = build_run_spec(_apply_actor_count(config, actors))
    store = RunStore(_find_unused_directory(path.stem) if out is None else out)
    store.require_unused_location()
    address = _resolve_address(local, address)
    check_device(run_spec.config, local, address)
    initial_checkpoint = create_initial_checkpoint(run_spec, path.parent)
    for variable in run_spec.variables:
        if description := run_spec.model.describe_variable(variable):
            logging.getLogger(__name__).info("cv %s: %s", variable.axis.name, description)
    with _create_monitoring_server(metrics_host, metrics_port) as monitoring_server:
        driver = Driver(run_spec, store.create_run(initial_checkpoint), initial_checkpoint, observer)
        with (
            monitoring_server.serve_run(store.location, run_spec.config, driver) if monitoring_server else nullcontext()
        ):
            driver.execute_run(local, address)
    return Run(store.location)


def resume(
    location: Location,
    *,
    local: bool = False,
    address: str | None = None,
    actors: int | None = None,
    overrides: Iterable[str] = (),
    observer: Observer | None = None,
    metrics_port: int | None = None,
    metrics_host: str | None = None,
) -> Run:
    """Resume from the last checkpoint. `overrides` may change only `[stop]`, `[run]` and `model.allow_scripts`."""
    store = RunStore(location)
    checkpoint_names, checkpoint = store.list_checkpoints(), store.load_checkpoint()
    stored_config = Config.from_dict(checkpoint.config, checkpoint.files)
    config = _apply_actor_count(stored_config.apply_overrides(overrides), actors)
    old_settings, new_settings = stored_config.get_immutable_settings(), config.get_immutable_settings()
    for key in (key for key in old_settings | new_settings if old_settings.get(key) != new_settings.get(key)):
        raise InputError(
            f"cannot resume with {key} = {new_settings.get(key)!r}: the run was made with {old_settings.get(key)!r}"
        )
    run_spec, address = RunSpec(config), _resolve_address(local, address)
    run_spec.model.verify_energy()
    check_device(config, local, address)
    with _create_monitoring_server(metrics_host, metrics_port) as monitoring_server:
        writer = store.acquire_writer(checkpoint.status | {"state": "running"})
        if store.list_checkpoints() != checkpoint_names:  # the previous lease holder saved a newer checkpoint
            checkpoint = store.load_checkpoint()
        driver = Driver(run_spec, writer, checkpoint, observer)
        with monitoring_server.serve_run(store.location, config, driver) if monitoring_server else nullcontext():
            driver.execute_run(local, address)
    return Run(store.location)
