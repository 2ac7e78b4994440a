"""Faults on a Ray cluster of a head and two worker nodes. Run with -s to print each recovery time."""

import signal
import time

import pytest
from harness import (
    NO_ERROR_STOP,
    assert_bitwise_equal,
    assert_matches_exact_entropy,
    build_run_arguments,
    run_in_process,
    wait_until,
)
from machines import CLUSTER_ENVIRONMENT, RAY_PORT

import raysample
from raysample.storage.runs import RunStore

pytestmark = pytest.mark.system
RECOVERY_SECONDS, CHECKPOINT_SECONDS = 15, 3


class Cluster:
    """The head has no CPUs for walkers, and the workers cannot see the run's directory."""

    def __init__(self, boot_machine, parent_directory):
        self._boot_machine, self.run_directory = boot_machine, parent_directory / "run"
        self.head = boot_machine()
        self.head.start_ray("--head", f"--port={RAY_PORT}", "--num-cpus=0", "--include-dashboard=false")
        self.head.wait_for_ray()
        self.workers = [self.add_node(), self.add_node()]
        for worker in self.workers:
            worker.wait_for_ray()

    def add_node(self):
        node = self._boot_machine()
        node.run_shell(f"mount -t tmpfs none {self.run_directory.parent}")
        node.start_ray(f"--address={CLUSTER_ENVIRONMENT['RAY_ADDRESS']}", "--num-cpus=1")
        return node

    def start_run(self, *overrides):
        arguments = build_run_arguments(
            self.run_directory, NO_ERROR_STOP, f"run.checkpoint_seconds={CHECKPOINT_SECONDS}", *overrides
        )
        self.driver = self.head.start_raysample(*arguments, environment=CLUSTER_ENVIRONMENT)
        return self.wait_for_status(lambda status: status["actors"] == 2 and status["checkpoint_steps"])

    def wait_for_status(self, predicate, timeout_seconds=90):
        return self.driver.wait_for_status(self.run_directory, predicate, timeout_seconds)

    def wait_for_recovery(self, fault_name, predicate, min_steps, timeout_seconds=RECOVERY_SECONDS):
        """Wait until `predicate` holds and the step count grows. The count must never fall below `min_steps`."""
        start_time = time.monotonic()

        def is_recovered(status):
            assert status["steps"] >= min_steps
            return predicate(status)

        first_status = self.wait_for_status(is_recovered, timeout_seconds)
        status = self.wait_for_status(lambda status: status["steps"] > first_status["steps"], timeout_seconds)
        elapsed_seconds = time.monotonic() - start_time
        print(f"\n{fault_name}: sampling after {elapsed_seconds:.1f} s")
        assert elapsed_seconds < timeout_seconds
        return status

    def stop_run(self):
        run = raysample.open_run(self.run_directory)
        run.stop()
        self.driver.assert_exit_status(0)
        wait_until(lambda: not any(node.ray_process.find_actors() for node in (self.head, *self.workers)))
        return run

    def assert_converges(self):
        """The server fails a run in which an actor's merged steps differ from those that it sent."""
        run = self.stop_run()
        raysample.resume(self.run_directory, local=True, overrides=["stop.error=0.02"])
        assert run.status()["state"] == "converged"
        assert_matches_exact_entropy(run)


def create_status_predicate(actor_count, min_restart_count):
    return lambda status: status["actors"] == actor_count and status["restarts"] >= min_restart_count


def kill_actor(node):
    (actor,) = node.ray_process.find_actors()
    actor.kill()


@pytest.fixture
def cluster(boot_machine, tmp_path):
    return Cluster(boot_machine, tmp_path)


def test_run_recovers_after_actor_kill(cluster):
    previous_status = cluster.start_run()
    kill_actor(cluster.workers[0])
    cluster.wait_for_recovery("actor killed", create_status_predicate(2, 1), previous_status["steps"])
    cluster.assert_converges()


def test_run_recovers_after_node_crash_and_uses_new_node(cluster):
    previous_status = cluster.start_run()
    cluster.workers[0].ray_process.kill_processes()
    previous_status = cluster.wait_for_recovery("node crashed", create_status_predicate(1, 1), previous_status["steps"])
    cluster.workers.append(cluster.add_node())
    assert cluster.wait_for_status(create_status_predicate(2, 1))["steps"] > previous_status["steps"]
    assert cluster.workers[-1].ray_process.find_actors()
    cluster.assert_converges()


def test_run_recovers_after_network_partition(cluster):
    previous_status = cluster.start_run()
    cluster.workers[0].set_link_state("down")
    previous_status = cluster.wait_for_recovery("link cut", create_status_predicate(1, 1), previous_status["steps"])
    cluster.workers[0].set_link_state("up")
    # The other node keeps sampling. This one reconnects at TCP's next retransmission, which backs off with the outage.
    cluster.wait_for_recovery(
        "link restored", create_status_predicate(2, 1), previous_status["steps"], 3 * RECOVERY_SECONDS
    )
    cluster.assert_converges()


def test_run_recovers_from_checkpoint_after_server_kill(cluster):
    cluster.start_run()
    previous_status = cluster.wait_for_status(lambda status: status["sampling_seconds"] > 2.7 * CHECKPOINT_SECONDS)
    kill_actor(cluster.head)
    checkpoint_status = RunStore(cluster.run_directory).load_checkpoint().status
    lost_seconds = previous_status["sampling_seconds"] - checkpoint_status["sampling_seconds"]
    print(f"\nlost {lost_seconds:.1f} s of sampling")
    assert lost_seconds < CHECKPOINT_SECONDS + 2  # a checkpoint takes time to write
    cluster.wait_for_recovery("server killed", create_status_predicate(2, 1), checkpoint_status["steps"])
    cluster.assert_converges()


def test_deterministic_run_is_bitwise_equal_after_faults(cluster, tmp_path):
    """Bitwise equality shows that no tally was lost or counted twice."""
    lock_step = "run.deterministic=true", "run.actors=2"
    faults = {
        "actor killed": lambda: kill_actor(cluster.workers[0]),
        "server killed": lambda: kill_actor(cluster.head),
        "actor frozen": lambda: cluster.workers[1].ray_process.find_actors()[0].send_signal(signal.SIGSTOP),
    }
    status = cluster.start_run(*lock_step)
    for inject_fault in faults.values():
        inject_fault()
        status = cluster.wait_for_status(create_status_predicate(2, status["restarts"] + 1))
        status = cluster.wait_for_status(lambda current, previous=status: current["steps"] > previous["steps"])
    run = cluster.stop_run()
    run_in_process(tmp_path / "undisturbed", NO_ERROR_STOP, *lock_step, f"stop.steps={run.status()['steps']}")
    assert_bitwise_equal(cluster.run_directory, tmp_path / "undisturbed")
