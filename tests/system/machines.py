"""Temporary machines in Linux namespaces, on a network that has no link to the host's."""

import subprocess
import sys

from harness import ProcessManager, wait_until

# This shell is PID 1, so its exit kills the machine's processes. It exits when the test process closes its stdin.
_BOOT_SCRIPT = """
hostname "$1"; ip link set lo up; mount -t tmpfs none /run
{ echo 127.0.0.1 localhost; for n in 1 2 3 4 5; do echo "10.77.0.$n node$n"; done; } >/run/hosts
echo nameserver 127.0.0.1 >/run/resolv.conf
mount --bind /run/hosts /etc/hosts; mount --bind /run/resolv.conf /etc/resolv.conf
echo up; read -r || true
"""
_UNSHARE_OPTIONS = "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"
# At Ray's default niceness, any other work on the host would starve the actors.
_RAY_ENVIRONMENT = {"RAY_TMPDIR": "/run", "RAY_worker_niceness": "0"}
RAY_PORT = 6379
CLUSTER_ENVIRONMENT = {"RAY_ADDRESS": f"10.77.0.1:{RAY_PORT}", "RAY_AUTH_TOKEN": "0123456789abcdef" * 4}


class Machine(ProcessManager):
    """Machine N has the hostname nodeN and the address 10.77.0.N. Machine 1 also hosts the network bridge."""

    def __init__(self, log_directory, number=1, bridge_host=None):
        super().__init__(log_directory)
        self.name, self.address, self._bridge_host = f"node{number}", f"10.77.0.{number}", bridge_host
        command = ["unshare", *_UNSHARE_OPTIONS, "bash", "-ec", _BOOT_SCRIPT, "boot", self.name]
        self._init_process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._init_process.stdout.readline() == b"up\n"
        pid = self._init_process.pid
        self._nsenter_command = ["nsenter", f"-t{pid}", "-n", "-m", "-u", f"--pid=/proc/{pid}/ns/pid_for_children"]
        if bridge_host is None:
            # Without a fixed MAC address, the bridge would adopt the address of a newly attached interface.
            self.run_shell("ip link add eth0 address 02:00:00:00:00:01 type bridge")
        else:
            link_command = f"ip link add {self.name} type veth peer name eth0 netns {pid}"
            subprocess.run(["nsenter", f"-t{bridge_host._init_process.pid}", "-n", *link_command.split()], check=True)
            bridge_host.run_shell(f"ip link set {self.name} master eth0 up")
        self.run_shell(f"ip addr add {self.address}/24 dev eth0; ip link set eth0 up")

    def run_shell(self, script):
        return subprocess.run(
            [*self._nsenter_command, "bash", "-ec", script], check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def start_process(self, *command, environment=None):
        return super().start_process(
            *self._nsenter_command, *command, environment=_RAY_ENVIRONMENT | (environment or {})
        )

    def set_link_state(self, state):
        self._bridge_host.run_shell(f"ip link set {self.name} {state}")

    def start_ray(self, *options):
        program = sys.executable, "-u", "-m", "raysample", "node", self.name
        self.ray_process = self.start_process(
            *program, "--object-store-memory=200000000", "--block", *options, environment=CLUSTER_ENVIRONMENT
        )

    def wait_for_ray(self):
        wait_until(
            lambda: "Ray runtime started" in self.ray_process.output or self.ray_process.popen.poll() is not None
        )
        assert self.ray_process.popen.poll() is None, self.ray_process.output

    def close(self):
        super().close()
        self._init_process.communicate()
