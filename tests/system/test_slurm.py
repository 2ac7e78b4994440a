"""deploy/slurm.sbatch on a real Slurm of one node."""

import json
import os
import sys
from pathlib import Path

import pytest
from harness import (
    ISING_CONFIG,
    NO_ERROR_STOP,
    ROOT,
    SMALL_LATTICE,
    assert_matches_exact_entropy,
    format_overrides,
    wait_until,
)

import raysample

pytestmark = pytest.mark.system
SLURM_CONFIG = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket=/run/munge.socket,cred_expire=10
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=node1 CPUs=2 State=UNKNOWN
PartitionName=all Nodes=node1 Default=YES State=UP
"""
MUNGE_SCRIPT = """
chmod 755 /run; mungekey --create --keyfile=/run/munge.key
munged --force --socket=/run/munge.socket --key-file=/run/munge.key --log-file=/run/munge.log \
    --pid-file=/run/munge.pid --seed-file=/run/munge.seed
"""


def test_job_checkpoints_requeues_and_resumes(machine, tmp_path):
    run_directory, log_path = tmp_path / "run", tmp_path / "job.log"
    (tmp_path / "slurm.conf").write_text(SLURM_CONFIG)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {"SLURM_CONF": str(tmp_path / "slurm.conf"), "PATH": path, "RAYSAMPLE_TARGETS": str(tmp_path)}

    def run_client(*command):
        client = machine.start_process(*command, environment=environment)
        client.assert_exit_status(0)
        return client.output

    machine.run_shell(MUNGE_SCRIPT)
    controller = machine.start_process("slurmctld", "-D", environment=environment)
    machine.start_process("slurmd", "-D", environment=environment)
    wait_until(lambda: "idle" in run_client("sinfo"))
    script = (
        ROOT / "deploy" / "slurm.sbatch",
        ISING_CONFIG,
        run_directory,
        *format_overrides(SMALL_LATTICE, NO_ERROR_STOP, "run.checkpoint_seconds=600"),
    )
    job_id = run_client("sbatch", "--parsable", "--nodes=1", f"--output={log_path}", *script).strip()
    try:
        status_before_signal = controller.wait_for_status(
            run_directory, lambda status: status["actors"] == 2 and status["steps"]
        )
        (target,) = (json.loads(file.read_text())[0]["targets"][0] for file in tmp_path.glob("*.json"))
        fetch_script = f"from urllib.request import urlopen; print(urlopen('http://{target}/').read().decode())"
        assert target.startswith("node1:") and "<td>node1</td>" in run_client(sys.executable, "-c", fetch_script)
        # The script's --signal option sends the same signal, but with a resolution of one minute.
        run_client("scancel", "--batch", "--signal=USR1", job_id)
        wait_until(lambda: "Restarts=1" in run_client("scontrol", "show", "job", job_id))
        run = raysample.open_run(run_directory)
        stopped_status = run.status()
        assert (stopped_status["state"], stopped_status["message"]) == ("stopped", "stopped by SIGUSR1")
        assert stopped_status["checkpoint_steps"] > status_before_signal["steps"]
        controller.wait_for_status(
            run_directory, lambda status: status["actors"] == 2 and status["steps"] > stopped_status["steps"]
        )
        run.stop()
        wait_until(lambda: "JobState=COMPLETED" in run_client("scontrol", "show", "job", job_id))
    finally:
        print(log_path.read_text())
    assert stopped_status["steps"] in run.history().steps
    assert_matches_exact_entropy(run)
    wait_until(lambda: "raylet" not in machine.run_shell("ps -eo args"))
    assert not list(tmp_path.glob("*.json"))
    assert "Traceback" not in log_path.read_text()
