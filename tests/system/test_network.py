"""The addresses that Ray binds and connects to, on a machine with a non-loopback address and a default route."""

import re
import sys
from ipaddress import ip_address

import pytest
from harness import RAYSAMPLE_COMMAND, build_run_arguments, wait_until
from machines import CLUSTER_ENVIRONMENT, RAY_PORT

pytestmark = pytest.mark.system
_SOCKET_CALL_PATTERN = re.compile(
    r'(bind|connect|sendto|sendm?msg)\(.*?_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
)


@pytest.fixture
def trace_sockets(machine, tmp_path):
    """Return a function that runs a command and returns each (system call, address, port) of its process tree."""
    machine.run_shell("ip route add default dev eth0")

    def trace_command(*command, environment=None):
        calls, output = "trace=bind,connect,sendto,sendmsg,sendmmsg", tmp_path / "trace"
        strace = "strace", "-f", "--seccomp-bpf", "-s0", "-e", calls, "-o", output
        machine.start_process(*strace, *command, environment=environment).assert_exit_status(0)
        matches = [
            (call, ip_address(host), int(port)) for call, port, host in _SOCKET_CALL_PATTERN.findall(output.read_text())
        ]
        return {(call, getattr(host, "ipv4_mapped", None) or host, port) for call, host, port in matches}

    return trace_command


def select_external_calls(calls):
    return {(call, str(host)) for call, host, port in calls if not host.is_loopback or port == 53}


def test_trace_detects_non_loopback_bind_and_connect(machine, trace_sockets):
    program = (
        f"import socket as s; server = s.create_server(('', 4000)); s.create_connection(('{machine.address}', 4000))"
    )
    calls = trace_sockets(sys.executable, "-c", program)
    assert select_external_calls(calls) == {("bind", "0.0.0.0"), ("connect", machine.address)}


def test_default_run_and_metrics_use_only_loopback(trace_sockets, tmp_path):
    calls = trace_sockets(*RAYSAMPLE_COMMAND, *build_run_arguments(tmp_path / "run"), "--metrics-port=9464")
    assert ("bind", ip_address("127.0.0.1"), 9464) in calls
    assert {"bind", "connect"} <= {call for call, _, _ in calls}
    assert select_external_calls(calls) == set()


def test_non_ray_server_at_ray_address_fails_with_message(machine, tmp_path):
    http_server = machine.start_process(sys.executable, "-u", "-m", "http.server", "--directory", "/run", RAY_PORT)
    wait_until(lambda: "Serving" in http_server.output)
    driver = machine.start_raysample(*build_run_arguments(tmp_path / "run"), environment=CLUSTER_ENVIRONMENT)
    driver.assert_exit_status(1, f"raysample: cannot join Ray at {CLUSTER_ENVIRONMENT['RAY_ADDRESS']}")


def test_cluster_connects_only_to_its_own_address(machine, trace_sockets, tmp_path):
    node = f"{sys.executable} -m raysample node node1 --object-store-memory=200000000"
    script = f"""
    {node} --head --port={RAY_PORT} --num-cpus=0 --include-dashboard=false
    {node} --address=$RAY_ADDRESS --num-cpus=1
    "$@"
    """
    # A separate PID namespace terminates the nodes when the run exits.
    command = "unshare", "--pid", "--fork", "--mount-proc", "bash", "-ec", script, "cluster", *RAYSAMPLE_COMMAND
    calls = trace_sockets(*command, *build_run_arguments(tmp_path / "run"), environment=CLUSTER_ENVIRONMENT)
    assert {host for call, host in select_external_calls(calls) if call != "bind"} == {machine.address}
