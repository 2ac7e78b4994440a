"""The stored keys of format 1 for the estimate, and the defaults of configs that were stored without them.

Every string here is part of the format: a field may be renamed, and its key may not.
"""

import copy
from collections.abc import Mapping
from typing import Any

from raysample.space.grid import Axis, Grid
from raysample.statistics.estimate import Estimate, Profile

type Tree = dict[str, Any]

# A new setting is listed here with the value that reproduces the behaviour before it existed.
_KIND_DEFAULTS: dict[tuple[str, str], Tree] = {
    ("model", "duffing"): {"size": 10, "coupling": 3.0},
    ("model", "hopfield"): {"coupling": 1.0},
    ("model", "ising"): {"coupling": 1.0, "field": 0.0},
    ("model", "potts"): {"coupling": 1.0, "field": 0.0},
    ("method", "abf"): {"full_samples": 10.0},
    ("method", "anneal"): {"schedule": "response", "preserve_isomer": False},
    ("method", "entropic"): {"rule": "ratios", "rate": 1.0},
    ("method", "hebbian"): {"rule": "couplings", "target": 0.95, "noise": 0.15, "updates": 20, "lessons": 200},
    ("method", "tensor-abf"): {"max_rank": 256, "mesh": 32},
}


def add_defaults(stored_config: Tree) -> Tree:
    """A copy of `stored_config` in which each missing setting has its value of format 1."""
    config = copy.deepcopy(stored_config)
    for (name, kind), defaults in _KIND_DEFAULTS.items():
        if config.get(name, {}).get("kind") == kind:
            config[name] |= defaults | config[name]
    for variable in config.get("cv", {}).values():
        variable.setdefault("biased", True)
    for coordinate in config.get("model", {}).get("coordinates", {}).values():
        coordinate |= {"mass": 1.0, "periodic": False} | coordinate
    config.setdefault("stop", {}).setdefault("window", 10.0)
    config.setdefault("run", {}).setdefault("precision", "single")
    return config


def _encode_axis(axis: Axis) -> Tree:
    return {
        "name": axis.name,
        "low": axis.low,
        "high": axis.high,
        "bins": axis.bin_count,
        "periodic": axis.is_periodic,
        "levels": axis.is_discrete,
        "units": axis.units,
    }


def _decode_axis(tree: Mapping[str, Any]) -> Axis:
    return Axis(tree["name"], tree["low"], tree["high"], tree["bins"], tree["periodic"], tree["levels"], tree["units"])


def encode_estimate(estimate: Estimate) -> Tree:
    return {
        "kind": estimate.kind,
        "grid": {"axes": [_encode_axis(axis) for axis in estimate.grid.axes]},
        "temperature": estimate.temperature,
        "shares": estimate.group_fractions,
        "log_weight": estimate.log_weight,
        "count": estimate.bin_counts,
        "bias": estimate.bias,
        "averages": estimate.averages,
        "profiles": [
            {"axis": _encode_axis(profile.axis), "log_weight": profile.log_weight, "count": profile.bin_counts}
            for profile in estimate.profiles
        ],
        "states": estimate.states,
        "energy_axis": estimate.energy_axis,
        "moments": estimate.moments,
        "means": estimate.means,
        "open_ends": estimate.open_ends,
        "settled": estimate.is_equilibrated,
        "absolute": estimate.is_absolute,
        "systematic_error": estimate.systematic_error,
        "systematic_average_errors": estimate.systematic_average_errors,
        "leading_profiles": estimate.biased_profile_count,
        "tensor": estimate.tensor,
    }


def decode_estimate(tree: Mapping[str, Any]) -> Estimate:
    return Estimate(
        kind=tree["kind"],
        grid=Grid(tuple(map(_decode_axis, tree["grid"]["axes"]))),
        temperature=tree["temperature"],
        group_fractions=tree["shares"],
        log_weight=tree["log_weight"],
        bin_counts=tree["count"],
        bias=tree["bias"],
        averages=tree["averages"],
        profiles=[Profile(_decode_axis(item["axis"]), item["log_weight"], item["count"]) for item in tree["profiles"]],
        states=tree["states"],
        energy_axis=tree["energy_axis"],
        moments=tree["moments"],
        means=tree["means"],
        open_ends=[(lower, upper) for lower, upper in tree["open_ends"]],
        is_equilibrated=tree["settled"],
        is_absolute=tree["absolute"],
        systematic_error=tree.get("systematic_error", 0.0),
        systematic_average_errors=tree.get("systematic_average_errors", {}),
        biased_profile_count=tree["leading_profiles"],
        tensor=tree["tensor"],
    )
