"""The messages between walker actors and the bias server."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from raysample.arrays import Arrays
from raysample.config.settings import Device
from raysample.statistics.samples import Samples


class ActorId(NamedTuple):
    """Identifies an actor instance. A server restart increments `epoch`, and an actor restart `incarnation`."""

    epoch: int
    slot: int
    incarnation: int


class ActorCapacity(NamedTuple):
    """The device and the maximum walker count of an actor."""

    device: Device
    walker_count: int
    is_compiling: bool = False  # if true, only equilibration walkers run, and `walker_count` is an upper bound


@dataclass
class Tally:
    sender: ActorId
    sequence_number: int  # starts at 1; the server drops duplicates
    total_step_count: int  # cumulative over the sender's tallies; the server uses it to verify exactly-once merging
    bias_version: int  # the oldest version used for these samples
    samples: Samples
    walker_state: Arrays | None = None  # the state after these samples; sent periodically
    is_production: bool = False  # whether the walkers were resampled from the reservoir


@dataclass
class ServerReply:
    """The reply to `register_actor` or `submit_tally`: the current bias and the limits of the next chunk."""

    bias_version: int
    bias: Arrays | None  # None if the actor already has `bias_version`
    group_ids: list[int]
    sweep_count: int  # the target length of the next chunk
    min_seconds: float  # the minimum chunk duration, with which a busy server applies back-pressure
    max_seconds: float
    max_sweep_count: int  # the limit from stop.steps, which applies even if the next reply is late
    is_final: bool = False  # submit the remaining samples, and exit
    is_evicted: bool = False  # exit immediately: the server drops further tallies from this sender
    is_round_pending: bool = False  # the round is not complete, so send the same tally again
    walker_state: Arrays | None = None  # the initial state of a newly registered actor
    is_exact_resume: bool = False  # whether `walker_state` is this slot's saved state, whose random streams continue
    is_equilibrating: bool = False  # run only the equilibration walkers
    is_filling_reservoir: bool = False  # record their states for the reservoir
    is_production: bool = False  # walkers keep their groups; new `group_ids` require `get_initial_states`

    @classmethod
    def create_eviction(cls) -> ServerReply:
        return cls(0, None, [], 0, 0.0, 0.0, 0, is_evicted=True)


class ServerReport(NamedTuple):
    """The server's status and the liveness of the actors, for the supervisor."""

    status: dict[str, Any]
    live_incarnations: set[int]  # the incarnations with a heartbeat in the last `heartbeat_timeout`
    heartbeat_timeout: float  # in seconds
