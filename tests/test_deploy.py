"""Tests of the Kubernetes launcher that need no cluster. tests/system tests the Slurm launcher."""

import os
import shlex
import sys
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import yaml
from harness import ROOT, SMALL_LATTICE, ProcessManager, format_overrides

import raysample

CONFIG_MAP, JOB = yaml.safe_load_all((ROOT / "deploy" / "rayjob.yaml").read_text())
CLUSTER = JOB["spec"]["rayClusterSpec"]


def test_job_ray_version_matches_installed_version():
    assert CLUSTER["rayVersion"] == version("ray")


def test_prometheus_scrapes_entrypoint_metrics_port():
    arguments, head = shlex.split(JOB["spec"]["entrypoint"]), CLUSTER["headGroupSpec"]["template"]
    metrics_port = arguments[arguments.index("--metrics-port") + 1]
    monitor = yaml.safe_load((ROOT / "deploy" / "monitoring" / "podmonitor.yaml").read_text())["spec"]
    ports = {port["name"]: str(port["containerPort"]) for port in head["spec"]["containers"][0]["ports"]}
    assert ports[monitor["podMetricsEndpoints"][0]["port"]] == metrics_port
    assert head["metadata"]["annotations"]["prometheus.io/port"] == metrics_port
    assert monitor["selector"]["matchLabels"].items() <= head["metadata"]["labels"].items()


def test_entrypoint_starts_run_then_resumes_it(tmp_path):
    script, config, _, *options = shlex.split(JOB["spec"]["entrypoint"])
    (mount,) = CLUSTER["headGroupSpec"]["template"]["spec"]["containers"][0]["volumeMounts"]
    (tmp_path / "config.toml").write_text(CONFIG_MAP["data"][os.path.relpath(config, mount["mountPath"])])
    command = ROOT / "deploy" / script, tmp_path / "config.toml", tmp_path / "run", *options, "--local", "--actors", 1
    command += "--metrics-host", "127.0.0.1", "--metrics-port", 0
    environment = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with closing(ProcessManager(tmp_path)) as processes:
        for max_steps in 1e6, 2e6:
            processes.start_process(
                *command, *format_overrides(SMALL_LATTICE, f"stop.steps={max_steps}"), environment=environment
            ).assert_exit_status(0)
            assert raysample.open_run(tmp_path / "run").status()["steps"] >= max_steps
