"""Runs stored on a real S3 server (MinIO), which runs on a separate machine."""

import sys
import time

import pytest
import xarray as xr
from harness import (
    NO_ERROR_STOP,
    assert_matches_exact_entropy,
    build_run_arguments,
    format_overrides,
    parse_strict_json,
    wait_until,
)

import raysample

pytestmark = pytest.mark.system
RUN_URL, KEY, SECRET = "s3://runs/ising", "raysample", "not-a-secret"
SERVER_ENVIRONMENT = {
    "MINIO_ROOT_USER": KEY,
    "MINIO_ROOT_PASSWORD": SECRET,
    "MINIO_UPDATE": "off",
    "MINIO_CALLHOME_ENABLE": "off",
    "MINIO_BROWSER": "off",
}
CLIENT_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://10.77.0.2:9000",
}
DOWNLOAD_SCRIPT = """
import sys
from pathlib import Path
from obstore.store import S3Store

store = S3Store.from_url(sys.argv[1], client_options={"allow_http": True})
for entry in store.list().collect():
    path = Path(sys.argv[2], entry["path"])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(store.get(entry["path"]).bytes())
"""


class S3Deployment:
    def __init__(self, boot_machine, directory):
        self.client, self.server, self._directory = boot_machine(), boot_machine(), directory
        (directory / "minio" / "runs").mkdir(parents=True)
        self.start_server()

    def start_server(self):
        self.minio = self.server.start_process(
            "minio", "server", self._directory / "minio", environment=SERVER_ENVIRONMENT
        )
        wait_until(lambda: "there is no run" in self.read_output("status", "s3://runs/absent"))

    def start_raysample(self, *arguments, machine=None, **environment_overrides):
        return (machine or self.client).start_raysample(
            *arguments, environment=CLIENT_ENVIRONMENT | environment_overrides
        )

    def read_output(self, *arguments):
        process = self.start_raysample(*arguments)
        process.popen.wait()
        return process.output

    def wait_for_checkpoint(self, previous_steps=0):
        def read_checkpoint_steps():
            output = self.read_output("status", RUN_URL, "--json")
            steps = parse_strict_json(output)["checkpoint_steps"] if output.startswith("{") else 0
            return steps > previous_steps and steps

        return wait_until(read_checkpoint_steps)

    def assert_resume_converges(self, previous_steps):
        resumed = self.start_raysample("resume", RUN_URL, "--local", *format_overrides("stop.error=0.01"))
        resumed.assert_exit_status(0, "converged")
        assert "damaged" not in resumed.output
        self.client.start_process(
            sys.executable, "-c", DOWNLOAD_SCRIPT, RUN_URL, self._directory / "copy", environment=CLIENT_ENVIRONMENT
        ).assert_exit_status(0)
        run = raysample.open_run(self._directory / "copy")
        assert run.status()["steps"] > previous_steps
        assert_matches_exact_entropy(run)
        xr.testing.assert_identical(xr.open_zarr(self._directory / "copy" / "result.zarr"), run.entropy())


@pytest.fixture
def deployment(boot_machine, tmp_path):
    return S3Deployment(boot_machine, tmp_path)


def test_second_machine_acquires_lease_after_driver_kill(deployment):
    arguments = *build_run_arguments(RUN_URL, NO_ERROR_STOP, "run.checkpoint_seconds=1", "run.actors=1"), "--local"
    driver = deployment.start_raysample(*arguments)
    deployment.wait_for_checkpoint()
    deployment.start_raysample(*arguments).assert_exit_status(2, "already exists")
    deployment.start_raysample("resume", RUN_URL, "--local", machine=deployment.server).assert_exit_status(
        2, "another process"
    )
    driver.kill_processes()
    start_time, saved_steps = time.monotonic(), deployment.wait_for_checkpoint()
    driver = deployment.start_raysample("resume", RUN_URL, "--local", machine=deployment.server)
    wait_until(lambda: "steps/s" in driver.output)
    print(f"\nlease acquired and sampling {time.monotonic() - start_time:.1f} s after the kill")
    saved_steps = deployment.wait_for_checkpoint(saved_steps)
    deployment.start_raysample("stop", RUN_URL).assert_exit_status(0, "stopped on request")
    driver.assert_exit_status(0)
    deployment.assert_resume_converges(saved_steps)


def test_store_outage_fails_run_with_message_and_run_resumes(deployment):
    deployment.start_raysample("status", RUN_URL, AWS_SECRET_ACCESS_KEY="mistyped").assert_exit_status(
        1, f"raysample: cannot read {RUN_URL}"
    )
    driver = deployment.start_raysample(
        *build_run_arguments(RUN_URL, NO_ERROR_STOP, "run.checkpoint_seconds=1"), "--actors", 1
    )
    saved_steps = deployment.wait_for_checkpoint()
    deployment.minio.kill_processes()
    driver.assert_exit_status(1, "raysample: cannot ")
    assert RUN_URL in driver.output.splitlines()[-1]
    driver.assert_no_orphans()
    deployment.start_server()
    deployment.assert_resume_converges(saved_steps)
