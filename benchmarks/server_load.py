"""Load test of the bias server on Ray: many simulated actors submit real Mueller-Brown tallies as its replies direct.

    uv run python benchmarks/server_load.py [ACTORS] [SECONDS]

The driver's calls run concurrently: four reports per second, and one checkpoint per checkpoint interval.
"""

import heapq
import queue
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

import raysample
from raysample.arrays import Arrays
from raysample.config.run_spec import RunSpec
from raysample.config.settings import Config
from raysample.samplers.native.sampler import NativeSampler
from raysample.service.hosts.base import ActorHandle
from raysample.service.hosts.ray import RayHost
from raysample.service.messages import ActorId, ServerReply, Tally
from raysample.service.server.bias_server import BiasServer
from raysample.service.supervisor import SERVER_THREAD_COUNT
from raysample.statistics.samples import Samples
from raysample.storage.checkpoint import Checkpoint
from raysample.storage.runs import RunStore

MUELLER_CONFIG = Path(__file__).parent.parent / "configs" / "mueller.toml"
EPOCH = 1
DISTINCT_TALLY_COUNT, SWEEPS_PER_TALLY = 8, 100_000
WARM_UP_SECONDS, SATURATED_SECONDS, MAX_PENDING_CALLS = 10.0, 10.0, 16
MAX_BIAS_AGE_SECONDS = 5.0


def create_warm_checkpoint() -> Checkpoint:
    with tempfile.TemporaryDirectory() as directory:
        run = raysample.run(MUELLER_CONFIG, Path(directory, "run"), local=True, actors=1)
        checkpoint = RunStore(run.location).load_checkpoint()
    return replace(checkpoint, config=Config.load(MUELLER_CONFIG, ["stop.error=0"]).table)


def record_chunks(config: Config, checkpoint: Checkpoint) -> list[tuple[Samples, Arrays]]:
    """Return sample chunks with their walker states. Each fills every bin, so a longer chunk would be no larger."""
    sampler = NativeSampler(RunSpec(config))
    sampler.load_state([EPOCH], checkpoint.server_state["walkers"][0])
    sampler.set_bias(checkpoint.server_state["bias"])
    sampler.set_groups([0])
    chunks = []
    for _ in range(DISTINCT_TALLY_COUNT):
        sampler.run_steps(SWEEPS_PER_TALLY)
        chunks.append((sampler.take_samples(), sampler.save_state()))
    return chunks


@dataclass
class Actor:
    actor_id: ActorId
    reply: ServerReply
    sequence_number: int = 0
    step_count: int = 0


class ActorSimulator:
    """Simulates the actors: each waits for the duration of a chunk, then submits a recorded one."""

    def __init__(self, server: ActorHandle, actor_count: int, chunks: list[tuple[Samples, Arrays]]) -> None:
        self._server, self._chunks = server, chunks
        self._sweeps_per_second = SWEEPS_PER_TALLY / chunks[0][0].cpu_seconds
        actor_ids = [ActorId(EPOCH, slot, slot + 1) for slot in range(actor_count)]
        self._actors = [
            Actor(actor_id, server.call_method("register_actor", actor_id).result()) for actor_id in actor_ids
        ]
        self._replies: queue.SimpleQueue[tuple[int, float, Future[ServerReply]]] = queue.SimpleQueue()
        self._fit_times = {self._actors[0].reply.bias_version: time.monotonic()}
        max_seconds = self._actors[-1].reply.max_seconds
        self._send_queue = [(time.monotonic() + max_seconds * slot / actor_count, slot) for slot in range(actor_count)]
        self._pending_count = 0

    def _submit_tally(self, slot: int) -> None:
        actor, send_time = self._actors[slot], time.monotonic()
        samples, walker_state = self._chunks[(slot + actor.sequence_number) % len(self._chunks)]
        actor.sequence_number, actor.step_count = actor.sequence_number + 1, actor.step_count + samples.step_count
        samples = replace(samples, group_ids=actor.reply.group_ids[:1])
        tally = Tally(
            actor.actor_id, actor.sequence_number, actor.step_count, actor.reply.bias_version, samples, walker_state
        )
        future = self._server.call_method("submit_tally", tally, actor.reply.bias_version)
        future.add_done_callback(lambda done: self._replies.put((slot, send_time, done)))
        self._pending_count += 1

    def _handle_reply(self, slot: int, send_time: float, reply: ServerReply) -> float:
        """Return the age in seconds of the actor's previous bias."""
        actor, now = self._actors[slot], time.monotonic()
        # A bias first arrives in the reply to the tally that triggered its fit, so it dates from that tally.
        self._fit_times.setdefault(reply.bias_version, send_time)
        age, actor.reply = now - self._fit_times[actor.reply.bias_version], reply
        chunk_seconds = min(max(reply.sweep_count / self._sweeps_per_second, reply.min_seconds), reply.max_seconds)
        heapq.heappush(self._send_queue, (send_time + chunk_seconds, slot))
        self._pending_count -= 1
        return age

    def simulate_load(self, seconds: float, is_paced: bool = True) -> list[float]:
        """Return the bias age of each answered tally. Without `is_paced`, submit as fast as the server replies."""
        ages, deadline = [], time.monotonic() + seconds
        while (now := time.monotonic()) < deadline:
            while self._send_queue and (
                self._send_queue[0][0] <= now if is_paced else self._pending_count < MAX_PENDING_CALLS
            ):
                self._submit_tally(heapq.heappop(self._send_queue)[1])
            try:
                slot, send_time, future = self._replies.get(timeout=0.002)
            except queue.Empty:
                continue
            ages.append(self._handle_reply(slot, send_time, future.result()))
        return ages


def simulate_driver(server: ActorHandle, checkpoint_seconds: float, stop_event: threading.Event) -> None:
    next_checkpoint_time = time.monotonic() + checkpoint_seconds
    while not stop_event.is_set():
        server.call_method("get_report", 0.25).result()
        if time.monotonic() > next_checkpoint_time:
            server.call_method("create_checkpoint").result()
            next_checkpoint_time += checkpoint_seconds


def measure_load(
    simulator: ActorSimulator, process: psutil.Process, seconds: float, is_paced: bool
) -> tuple[float, float, float]:
    """Return the tallies per second, the server's CPU usage in cores, and the maximum bias age."""
    process.cpu_percent()
    ages = simulator.simulate_load(seconds, is_paced)
    return len(ages) / seconds, process.cpu_percent() / 100, max(ages)


def main(actor_count: int = 1000, seconds: int = 40) -> None:
    checkpoint = create_warm_checkpoint()
    config = Config.from_dict(checkpoint.config)
    chunks = record_chunks(config, checkpoint)
    tally_bytes = sum(
        array.nbytes for array in (chunks[0][0].rows, *chunks[0][0].accumulators.values(), *chunks[0][1].values())
    )
    with closing(RayHost(None)) as host:
        server, stop_event = host.start_server(BiasServer, SERVER_THREAD_COUNT, checkpoint, EPOCH), threading.Event()
        simulator = ActorSimulator(server, actor_count, chunks)
        (process,) = (
            child for child in psutil.Process().children(recursive=True) if "ray::ActorWrapper" in child.name()
        )
        driver = threading.Thread(target=simulate_driver, args=[server, config.run.checkpoint_seconds, stop_event])
        driver.start()
        try:
            simulator.simulate_load(WARM_UP_SECONDS)
            rate, cpu_usage, max_age = measure_load(simulator, process, seconds, is_paced=True)
            max_rate, max_cpu_usage, _ = measure_load(simulator, process, SATURATED_SECONDS, is_paced=False)
        finally:
            stop_event.set()
            driver.join()
    print(f"actors       {actor_count:,}, sending {rate:.0f} tallies per second of {tally_bytes / 1000:.0f} kB each")
    print(f"server CPU   {cpu_usage:.2f} of a core (target: under 0.5)")
    print(f"oldest bias  {max_age:.1f} s (target: at most {MAX_BIAS_AGE_SECONDS:g})")
    print(f"limit        {max_rate:.0f} tallies per second, on {max_cpu_usage:.2f} of a core")
    print(f"cluster      {max_rate * MAX_BIAS_AGE_SECONDS:,.0f} actors, each sending every {MAX_BIAS_AGE_SECONDS:g} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
