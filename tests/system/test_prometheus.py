"""A real Prometheus with the config in deploy/monitoring, in a separate network namespace."""

import json
import math
import shlex
import shutil
import subprocess
import sys
from functools import partial

import pytest
import tomli_w
from harness import ROOT, format_overrides, wait_until
from surfaces import create_rotor_config

pytestmark = pytest.mark.system
MONITORING_DIRECTORY = ROOT / "deploy" / "monitoring"
UNSAFE_NAME = '=<b>"a\\run"'


@pytest.mark.parametrize("arguments", ["check config prometheus.yml", "test rules alerts.test.yml"])
def test_promtool_accepts_config_and_alert_rules(arguments):
    subprocess.run(["promtool", *arguments.split()], cwd=MONITORING_DIRECTORY, check=True)


def test_prometheus_discovers_runs_and_answers_every_dashboard_query(machine, tmp_path):
    def query_prometheus(expression):
        command = f"promtool query instant -o json http://127.0.0.1:9090 {shlex.quote(expression)}"
        rows = json.loads(machine.run_shell(f"{command} 2>/dev/null || echo []"))
        return {row["metric"].get("run"): float(row["value"][1]) for row in rows}

    config_directory = shutil.copytree(MONITORING_DIRECTORY, tmp_path / "monitoring")
    (tmp_path / "rotors.toml").write_text(tomli_w.dumps(create_rotor_config() | {"stop": {"error": 1e-9}}))
    options = "--local", "--actors=1"
    static_driver = machine.start_raysample(
        "run", tmp_path / "rotors.toml", "--out", tmp_path / UNSAFE_NAME, *options, "--metrics-port=9464"
    )
    discovered_runs = {
        "spin_glass_anneal": ["stop.seconds=100"],
        "hebbian": ["method.lessons=100000", "method.rate=1e-9"],
    }
    discovered_drivers = [
        machine.start_raysample(
            *(
                "run",
                ROOT / "configs" / f"{name}.toml",
                "--out",
                tmp_path / name,
                *format_overrides(*overrides),
                *options,
            ),
            *("--metrics-port=0", f"--metrics-host={machine.address}"),
            environment={"RAYSAMPLE_TARGETS": str(config_directory / "targets")},
        )
        for name, overrides in discovered_runs.items()
    ]
    machine.start_process(
        "prometheus",
        f"--config.file={config_directory / 'prometheus.yml'}",
        f"--storage.tsdb.path={tmp_path / 'samples'}",
        "--web.listen-address=127.0.0.1:9090",
    )
    wait_until(lambda: len(query_prometheus("rate(raysample_steps_total[1m]) > 0")) == 3)
    for selector in "tensor_residual > 0", "measure{name='temperature'}", "measure{name='overlap'}":
        wait_until(partial(query_prometheus, f"raysample_{selector}"))
    assert query_prometheus("raysample_run_info").keys() == {
        str(tmp_path / name) for name in (UNSAFE_NAME, *discovered_runs)
    }

    dashboard = json.loads((MONITORING_DIRECTORY / "grafana" / "dashboards" / "raysample.json").read_text())
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    results = {expression: query_prometheus(expression.replace("$run", ".*")) for expression in expressions}
    assert [e for e, values in results.items() if not any(map(math.isfinite, values.values()))] == []
    print(f"each of {len(results)} queries returned a finite value")

    fetch_script = "from urllib.request import urlopen; print(urlopen('http://127.0.0.1:9464/metrics').read().decode())"
    metrics = machine.run_shell(shlex.join([sys.executable, "-c", fetch_script]))
    assert "raysample_steps_total" in metrics
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    for driver in static_driver, *discovered_drivers:
        assert "Traceback" not in driver.output
