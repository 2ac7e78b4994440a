"""The page, the terminal, the metrics, the report and the plots, for each kind of result."""

import io
import math
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from harness import ROOT
from pages import UNSAFE_NAME, Page
from rich.console import Console
from surfaces import create_rotor_config

import raysample
from raysample.analysis.dataset_grid import create_corner_grid
from raysample.cli.results import ExportKind
from raysample.config.run_spec import RunSpec
from raysample.config.settings import Config
from raysample.errors import InputError
from raysample.monitoring import terminal
from raysample.monitoring.convergence_summary import summarize_convergence
from raysample.monitoring.live import LivePage
from raysample.monitoring.metrics import RunMetrics
from raysample.monitoring.report import render_report
from raysample.plotting.charts import Charts, create_past_results
from raysample.plotting.figures import create_figure, render_figure
from raysample.plotting.plots import create_panels
from raysample.progress import ProgressDisplay, estimate_remaining_seconds, format_summary
from raysample.service.initial_bias import create_warm_start_state
from raysample.service.server.backfill import backfill_estimate_history
from raysample.service.server.bias_server import BiasServer
from raysample.service.server.state_format1 import decode_block
from raysample.statistics.blocks import BlockSums
from raysample.storage.runs import RunStore


def load_example(name, **tables):
    config = Config.load(ROOT / "configs" / f"{name}.toml")
    return Config.from_dict(config.table | tables, config.files)


CONFIGS = {
    "anneal": lambda: load_example(
        "spin_glass_anneal", observables={UNSAFE_NAME: "magnetization"}, stop={"steps": 2e6}
    ),
    "hebbian": lambda: load_example("hebbian"),
    "tensor-abf": lambda: create_rotor_config((UNSAFE_NAME, "b", "c", "d")) | {"stop": {"steps": 6e6}},
    "unbiased": lambda: (
        create_rotor_config() | {"method": {"kind": "unbiased"}, "cv": {}, "observables": {UNSAFE_NAME: "cos(b)"}}
    ),
    "abf": lambda: load_example("mueller", stop={"steps": 2e7}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory, options = tmp_path_factory.mktemp("runs"), ["seed=1", "run.deterministic=true", "run.actors=1"]
    return {
        kind: raysample.run(create_config(), directory / kind, local=True, overrides=options)
        for kind, create_config in CONFIGS.items()
    }


def load_checkpoint(run):
    return RunStore(run.location).load_checkpoint()


def create_live_run(run):
    server = BiasServer(load_checkpoint(run), 1)
    server._assessment = server._run_state.assess_convergence(64)
    status = run.status() | server.get_report().status
    return SimpleNamespace(
        status=status, get_latest_results=lambda: replace(server.get_latest_results(), status=status)
    )


@pytest.mark.parametrize(
    ("kind", "labels", "terminal_text"),
    [
        ("anneal", {UNSAFE_NAME, "cooling rate", "temperature"}, "lowest energy over the run"),
        ("hebbian", {"pattern", "probability", "lowest overlap"}, "lowest overlap over the run"),
        ("tensor-abf", {UNSAFE_NAME, "d", "samples"}, f"{UNSAFE_NAME}: 0 to "),
        ("unbiased", {"mean"}, f"{UNSAFE_NAME}: -0.4"),
    ],
)
def test_live_page_and_terminal_show_result_of_each_method(runs, kind, labels, terminal_text):
    live, console = create_live_run(runs[kind]), Console(file=io.StringIO(), width=200)
    page = Page(LivePage("run", live).render_page())
    assert labels <= page.extract_plot_labels() and "Still running" in page.text
    assert ("round trips" in page.text) == ("coverage" in page.text) == (kind not in ("anneal", "hebbian"))
    console.print(terminal.render_screen("run", live.status, terminal.render_plots(load_checkpoint(runs[kind]))))
    assert terminal_text in console.file.getvalue()


def test_metrics_include_method_specific_values(runs):
    def collect_metrics(kind):
        families = RunMetrics("run", {}, create_live_run(runs[kind]).status.copy).collect()
        return {
            metric.labels.get("name", metric.name): metric.value for family in families for metric in family.samples
        }

    tensor, anneal = collect_metrics("tensor-abf"), collect_metrics("anneal")
    last_row = runs["tensor-abf"].history().isel(assessment=-1)
    assert tensor["raysample_tensor_rank"] == last_row["rank"] > 0
    assert tensor["raysample_tensor_residual"] == last_row["residual"]
    assert (anneal["lowest_energy"], anneal["progress"]) == (-20, 1) and math.isnan(anneal["raysample_coverage"])


@pytest.mark.parametrize(
    ("kind", "phrases"),
    [
        ("anneal", ["Cooled to the end", "The lowest energy is -20.", "ended in the best basin", "The lowest state"]),
        ("hebbian", ["Converged", "The overlap with the patterns is 0.9", "The learnt couplings", "trials"]),
        ("tensor-abf", ["Which CVs matter", "The most strongly coupled pairs", "Free energy over time", "Basins"]),
    ],
)
def test_report_includes_method_specific_results(runs, kind, phrases):
    page = Page(render_report("run", load_checkpoint(runs[kind])))
    assert [phrase for phrase in phrases if phrase not in page.text] == []
    assert page.sources and all(source.startswith("data:") for source in page.sources)


def test_most_strongly_coupled_pair_is_plotted_first(runs):
    (pairs,) = (
        chart for chart in Charts(load_checkpoint(runs["tensor-abf"])).create_all_charts() if chart.name == "pairs"
    )
    image = create_figure(pairs.panels).axes[0].images[0].get_array()
    np.testing.assert_array_equal(
        image.filled(np.nan), runs["tensor-abf"].free_energy([UNSAFE_NAME, "c"]).free_energy.T
    )


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("anneal", {"thermo", "history", "minimum"}),
        ("hebbian", {"history", "minimum", "overlaps", "couplings", "fields"}),
        ("tensor-abf", {"free-energy", "cvs", "states", "basins", "history"}),
    ],
)
def test_every_non_scalar_export_can_be_plotted(runs, kind, expected):
    datasets = {}
    for export in set(ExportKind) - {ExportKind.DIFFERENCE}:
        with suppress(InputError):
            datasets[export] = getattr(runs[kind], export.replace("-", "_"))()
    assert {export for export, dataset in datasets.items() if dataset.dims} == expected
    for export in expected:
        assert b"<svg" in render_figure(create_figure(create_panels(datasets[export])[:1], quick=True), "svg"), export
    with pytest.raises(InputError, match="nothing to plot"):
        runs["tensor-abf"].minimum().plot()


def test_overlap_plot_shows_every_pattern_with_error_bar(runs):
    original = runs["hebbian"].overlaps()
    overlaps = original.isel(pattern=np.arange(40) % 5).assign_coords(pattern=np.arange(40))
    axes = overlaps.plot().axes[0]
    np.testing.assert_array_equal(axes.lines[0].get_ydata(), overlaps.overlap)
    bars = np.array(axes.collections[0].get_segments())[..., 1]
    np.testing.assert_allclose(np.ptp(bars, axis=1), 4 * overlaps.overlap_error)


def test_anneal_progress_shows_temperature_and_remaining_time(runs):
    metrics = {"progress": 0.25, "temperature": 1.5, "lowest_energy": -18.0}
    status = runs["anneal"].status() | {"state": "running", "steps": 100, "assessed_steps": 100, "measures": metrics}
    status |= {"stop": {"error": 0, "seconds": None, "steps": None}, "summary": {}}
    assert estimate_remaining_seconds(status, 10) == 30
    assert "temperature 1.5 | lowest energy -18" in ProgressDisplay().format_line(status)
    assert "temperature 1.5" in format_summary(status) and "coverage" not in format_summary(status)
    assert summarize_convergence(status).reasons == ["The lowest energy so far is -18."]


def test_estimate_history_is_backfilled_after_single_assessment(runs):
    checkpoint, final = load_checkpoint(runs["abf"]), runs["abf"].free_energy().free_energy
    block_sums = BlockSums((0, 0, 0), [decode_block(block) for block in checkpoint.server_state["blocks"]])
    method = RunSpec(Config.from_dict(checkpoint.config)).method
    history = backfill_estimate_history(checkpoint.estimate_history[-1:], method, block_sums)
    residuals = [
        float((create_past_results(checkpoint, record).get_main_result().free_energy - final).where(final < 100).std())
        for record in history
    ]
    assert len(history) > 2 and residuals[0] > residuals[-2] > 1e-3 > residuals[-1]
    fraction = history[-2]["steps"] / 2 / history[-1]["steps"]  # of all steps, in the block that history[-2] uses
    assert residuals[-2] < 4 * runs["abf"].status()["error"] / math.sqrt(fraction) < 2


@pytest.mark.parametrize(("kind", "cv"), [("abf", "y"), ("tensor-abf", "c")])
def test_profile_history_plot_ends_with_result(runs, kind, cv):
    (axes,) = runs[kind].plot_over_time(cv).axes
    assert len(axes.lines) == len(load_checkpoint(runs[kind]).estimate_history) > 2
    np.testing.assert_allclose(axes.lines[-1].get_ydata(), runs[kind].free_energy(cv).free_energy, atol=1e-3)
    with pytest.raises(InputError, match="no surface to show"):
        runs["anneal"].plot_over_time()


def test_abf_initial_bias_comes_from_cv_pair_of_tensor_run(runs, tmp_path):
    config = create_rotor_config((UNSAFE_NAME, "b", "c", "d")) | {"method": {"kind": "abf"}}
    del config["cv"]["b"], config["cv"]["d"]
    state = create_warm_start_state(RunSpec(Config.from_dict(config)), runs["tensor-abf"].location, tmp_path)
    bias = state["bias"]["free_energy"]
    pair = create_corner_grid(runs["tensor-abf"].free_energy([UNSAFE_NAME, "c"])).spline_values
    swapped = pair.reshape(24, 24).T.ravel()
    assert np.std(bias - pair) < min(np.std(pair) / 2, np.std(bias - swapped))  # the bias is a smoothed `pair`
