"""Metrics, the live page, the terminal and the report, without Prometheus or a browser (see tests/system)."""

import io
import json
import math
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import pytest
from harness import ISING_CONFIG, NO_ERROR_STOP, SMALL_LATTICE, read_directory, run_in_process, wait_until
from pages import UNSAFE_NAME, Page
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from surfaces import create_surface

import raysample
from raysample.config.settings import Config
from raysample.errors import InputError
from raysample.monitoring import live, terminal
from raysample.monitoring.convergence_summary import summarize_convergence
from raysample.monitoring.metrics import RunMetrics
from raysample.plotting.charts import create_past_results
from raysample.plotting.figures import create_figure, save_figure
from raysample.plotting.plots import create_panels
from raysample.rates import RateEstimator
from raysample.service.driver import create_initial_status
from raysample.service.messages import ActorId
from raysample.service.server.bias_server import BiasServer
from raysample.statistics.estimate_history import MAX_HISTORY_LENGTH, extend_estimate_history
from raysample.storage.checkpoint import Checkpoint
from raysample.storage.runs import RunStore


def fetch_text(url):
    with urlopen(url) as response:
        return response.read().decode()


def fetch_metrics(url):
    families = text_string_to_metric_families(fetch_text(f"{url}/metrics"))
    return {sample.name: sample for family in families for sample in family.samples}


@contextmanager
def start_live_run(output_directory, targets_directory, *overrides):
    options = {"actors": 1, "metrics_port": 0}
    thread = threading.Thread(target=run_in_process, args=[output_directory, NO_ERROR_STOP, *overrides], kwargs=options)
    with patch.dict("os.environ", RAYSAMPLE_TARGETS=str(targets_directory)):
        thread.start()
        (file,) = wait_until(lambda: list(targets_directory.glob("*.json")))
    try:
        yield f"http://{json.loads(file.read_text())[0]['targets'][0]}"
    finally:
        raysample.open_run(output_directory).stop()
        thread.join()
    assert not file.exists()


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("finished") / UNSAFE_NAME
    config = Config.load(ISING_CONFIG, [SMALL_LATTICE, "stop.error=0.03", "run.deterministic=true"]).table
    return raysample.run(config | {"cv": {UNSAFE_NAME: config["cv"]["E"]}}, output_directory, local=True, actors=1)


def test_live_run_serves_metrics_and_page_on_loopback(tmp_path):
    with (
        ThreadPoolExecutor() as executor,
        start_live_run(tmp_path / UNSAFE_NAME, tmp_path, "run.checkpoint_seconds=0.5") as url,
    ):
        assert url.startswith("http://127.0.0.1:")
        wait_until(
            lambda: (
                fetch_metrics(url)["raysample_error"].value > 0
                and RunStore(tmp_path / UNSAFE_NAME).read_status()["checkpoint_steps"]
            )
        )
        metrics, page = fetch_metrics(url), Page(fetch_text(url))
        assert {sample.labels["run"] for sample in metrics.values()} == {str(tmp_path / UNSAFE_NAME)}
        for name in ["steps_total", "steps_per_second", "coverage", "flatness", "bias_version", "fit_seconds_total"]:
            assert metrics[f"raysample_{name}"].value > 0
        assert metrics["raysample_actors"].value == metrics["raysample_wanted_actors"].value == 1
        assert math.isnan(metrics["raysample_tensor_rank"].value)
        assert UNSAFE_NAME in page.text and socket.gethostname() in page.text and "standard error" in page.text
        assert len(page.sources) == 5 and all(source.startswith("data:") for source in page.sources)
        raysample.open_run(tmp_path / UNSAFE_NAME).report(tmp_path / "report.html")
        assert "Still running" in (tmp_path / "report.html").read_text()
        for request, code in (f"{url}/checkpoints", 404), (Request(url, b"stop"), 501):
            with pytest.raises(HTTPError) as error_info:
                urlopen(request)
            assert error_info.value.code == code
        final_update = executor.submit(
            wait_until, lambda: (update := json.loads(fetch_text(f"{url}/update")))["ended"] and update
        )
    assert "stopped on request" in final_update.result()["parts"]["standing"]


def test_invalid_metrics_port_is_rejected_before_any_write(tmp_path, finished_run):
    before = read_directory(finished_run.location)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(InputError, match=f"port {port}: Address already in use"):
            run_in_process(tmp_path / "run", metrics_port=port)
        with pytest.raises(InputError, match="already in use"):
            raysample.resume(finished_run.location, local=True, metrics_port=port)
    with pytest.raises(InputError, match="0 to 65535"):
        run_in_process(tmp_path / "run", metrics_port=70000)
    assert not (tmp_path / "run").exists() and read_directory(finished_run.location) == before


def test_series_count_and_status_size_are_bounded_with_1000_actors():
    config = Config.load(ISING_CONFIG, [SMALL_LATTICE])
    server, series_counts = BiasServer(Checkpoint(config.table, {}, create_initial_status(config)), 1), {}
    for slot in range(1000):
        server.register_actor(ActorId(1, slot, 1))
        if slot in (0, 999):
            status = create_initial_status(config) | server.get_report().status
            series_counts[status["actors"]] = sum(
                len(family.samples) for family in RunMetrics("r", {}, status.copy).collect()
            )
    assert series_counts[1] == series_counts[1000] > 20
    assert len(json.dumps(status)) < 4000


def test_get_latest_results_does_not_trigger_assessment(finished_run):
    checkpoint = RunStore(finished_run.location).load_checkpoint()
    server = BiasServer(checkpoint, 1)
    assert server.get_latest_results() is None
    server._apply_assessment(server._run_state.assess_convergence(64))
    with patch.object(type(server._run_state), "assess_convergence", side_effect=AssertionError):
        np.testing.assert_array_equal(server.get_latest_results().estimate.log_weight, checkpoint.estimate.log_weight)


def test_live_page_rate_limits_plot_rendering(finished_run, monkeypatch):
    checkpoint = RunStore(finished_run.location).load_checkpoint()
    run = SimpleNamespace(status=checkpoint.status, get_latest_results=lambda: checkpoint)
    page = live.LivePage("run", run)
    shown_version = str(page.render_update("")["shown"])
    run.status = checkpoint.status | {"assessed_steps": 2 * checkpoint.status["steps"]}
    assert list(page.render_update(shown_version)["parts"]) == ["standing", "actors"]
    monkeypatch.setattr(live.time, "monotonic", lambda: math.inf)
    assert "pictures" in page.render_update(shown_version)["parts"]


def test_report_starts_with_convergence_summary_and_escapes_names(finished_run, tmp_path):
    finished_run.report(tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    page = Page(html)
    assert page.text.partition(f"\n{finished_run.location}\n")[2].split()[0] == "Converged"
    assert "within the target of 0.03" in page.text and "numba " in page.text and "shape = [" in page.text
    assert "Entropy over time" in page.text and "heat_capacity_peak" in page.text
    assert all(source.startswith("data:") for source in page.sources) and "<script" not in html
    assert UNSAFE_NAME in page.extract_plot_labels()


def test_report_renders_for_run_without_result(tmp_path):
    config = Config.load(ISING_CONFIG)
    RunStore(tmp_path / "run").create_run(
        Checkpoint(config.table, {}, create_initial_status(config) | {"state": "failed"})
    )
    raysample.open_run(tmp_path / "run").report(tmp_path / "report.html")
    assert "nothing to plot" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("changes", "headline", "reason"),
    [
        ({"state": "budget", "error": 0.5}, "Not converged", "above the target of 0.03"),
        ({"state": "budget", "doubts": ["too few round trips"]}, "Not converged", "Too few round trips."),
        ({"state": "budget", "stop": {"error": 0}}, "Ended, and passed its checks", "no target"),
        ({"state": "budget", "doubts": ["x"], "stop": {"error": 0, "steps": 1}}, "Not converged", "stop.steps=4."),
        ({"state": "lost", "message": ""}, "Lost", "died without a word"),
        ({"state": "failed", "message": "a walker ran away"}, "Failed", "A walker ran away."),
    ],
)
def test_convergence_summary_states_headline_and_reason(finished_run, changes, headline, reason):
    summary = summarize_convergence(finished_run.status() | changes)
    assert summary.headline == headline and reason in " ".join(summary.reasons)


def test_estimate_history_is_bounded_log_spaced_and_ends_with_result(finished_run):
    checkpoint, history = RunStore(finished_run.location).load_checkpoint(with_server=False), []
    first_entropy, last_entropy = (
        create_past_results(checkpoint, checkpoint.estimate_history[index]).get_main_result().entropy
        for index in (0, -1)
    )
    np.testing.assert_allclose(last_entropy, finished_run.entropy().entropy, atol=1e-4)
    assert abs(first_entropy - last_entropy).max() > 0.01
    for steps in range(1, 2001):
        history = extend_estimate_history(history, checkpoint.estimate, steps**2, 0.0)
    gaps = np.diff(np.log([record["steps"] for record in history]))
    assert (
        len(history) == MAX_HISTORY_LENGTH
        and gaps.sum() == pytest.approx(np.log(2000**2))
        and gaps.max() < 2 * gaps.mean()
    )


def test_line_plot_shows_values_units_and_error_band(finished_run, tmp_path):
    entropy, (axes,) = finished_run.entropy(), finished_run.plot().axes
    np.testing.assert_array_equal(axes.lines[0].get_ydata(), entropy.entropy)
    assert np.isnan(entropy.entropy).sum() == 2 and axes.get_ylabel() == "entropy ($k_B$)"
    band_max = max(path.vertices[:, 1].max() for path in axes.collections[0].get_paths())
    assert band_max == pytest.approx((entropy.entropy + 2 * entropy.error).max())
    for suffix, signature in ("png", b"\x89PNG"), ("SVG", b"<?xml"):
        save_figure(finished_run.history().plot("error"), tmp_path / f"plot.{suffix}")
        assert (tmp_path / f"plot.{suffix}").read_bytes().startswith(signature)
    with pytest.raises(InputError, match="the columns are entropy, error, count"):
        entropy.plot("entrpy")
    with pytest.raises(ValueError, match="cannot be called directly"):
        entropy.drop_attrs().plot()


def test_heatmap_has_first_cv_on_x_axis_and_masks_missing_bins():
    dataset, _ = create_surface((True, False))
    dataset["free_energy"][:3] = np.nan
    axes = create_figure(create_panels(dataset)).axes[0]
    np.testing.assert_array_equal(axes.images[0].get_array().filled(np.nan), dataset.free_energy.T)
    assert (axes.get_xlabel(), axes.get_xlim()) == ("a (degrees)", (-180, 180))


def test_terminal_renders_surface_and_escapes_names(finished_run):
    checkpoint, console = RunStore(finished_run.location).load_checkpoint(), Console(file=io.StringIO(), width=200)
    console.print(terminal.render_screen(UNSAFE_NAME, checkpoint.status, terminal.render_plots(checkpoint)))
    console.print(terminal.render_plots(replace(checkpoint, history=[])))
    console.print(*terminal._render_surface(create_surface((True, False))[0]))
    text = console.file.getvalue()
    assert f"{UNSAFE_NAME}: Converged" in text and f"along {UNSAFE_NAME}" in text and "first checkpoint" in text
    assert text.count("▀") == 3 * 24 * 8
    assert next(line for line in text.splitlines() if "entropy: " in line).index("█") in range(9, 18)


def test_rate_estimate_decays_in_stall_and_resets_after_rollback():
    rate = RateEstimator()
    assert [rate.update_rate(second, 10 * second) for second in range(20)][-1] == 10
    assert rate.update_rate(1000, 190) < 0.1
    assert (rate.update_rate(1001, 50), rate.update_rate(1002, 70)) == (0, 20)
