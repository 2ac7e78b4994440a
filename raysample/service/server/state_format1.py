"""The stored keys of format 1 for the server's records. A field may be renamed, and its key may not."""

from collections.abc import Mapping
from typing import Any

from raysample.service.server.counters import Counters
from raysample.service.server.startup import StartupState
from raysample.statistics.blocks import Block
from raysample.storage.format1 import Tree


def encode_block(block: Block) -> Tree:
    return {"first_step": block.first_step, "sums": block.sums, "steps": block.step_count, "totals": block.totals}


def decode_block(tree: Mapping[str, Any]) -> Block:
    return Block(first_step=tree["first_step"], sums=tree["sums"], step_count=tree["steps"], totals=tree["totals"])


def encode_counters(counters: Counters) -> Tree:
    return {
        "version": counters.bias_version,
        "chunk": counters.chunk_steps,
        "last_chunk": counters.last_chunk_steps,
        "longest_seconds": counters.max_chunk_seconds,
        "explored": counters.explored_bin_count,
        "settled_at": counters.equilibration_step,
        "calm_refits": counters.stable_refit_count,
        "next_assessment": counters.next_assessment_step,
        "sampling_seconds": counters.sampling_seconds,
        "cpu_seconds": counters.cpu_seconds,
        "tallies": counters.tally_count,
        "dropped_tallies": counters.dropped_tally_count,
    }


def decode_counters(tree: Mapping[str, Any]) -> Counters:
    return Counters(
        bias_version=tree["version"],
        chunk_steps=tree["chunk"],
        last_chunk_steps=tree["last_chunk"],
        max_chunk_seconds=tree["longest_seconds"],
        explored_bin_count=tree["explored"],
        equilibration_step=tree["settled_at"],
        stable_refit_count=tree["calm_refits"],
        next_assessment_step=tree["next_assessment"],
        sampling_seconds=tree["sampling_seconds"],
        cpu_seconds=tree["cpu_seconds"],
        tally_count=tree["tallies"],
        dropped_tally_count=tree["dropped_tallies"],
    )


def encode_startup(startup: StartupState) -> Tree:
    return {
        "held_since": startup.bias_freeze_step,
        "trips_before": startup.round_trips_at_freeze,
        "pool": startup.reservoir,
        "released_at": startup.production_step,
        "founders": startup.ancestor_count,
    }


def decode_startup(tree: Mapping[str, Any]) -> StartupState:
    return StartupState(
        bias_freeze_step=tree["held_since"],
        round_trips_at_freeze=tree["trips_before"],
        reservoir=tree["pool"],
        production_step=tree["released_at"],
        ancestor_count=tree["founders"],
    )
