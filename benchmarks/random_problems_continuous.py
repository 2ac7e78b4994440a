"""Random continuous models: free energies by quadrature, and entropies in closed form.

Each model is written in reduced coordinates u = (x - origin) / length, and in units of kT.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from measure import DYNAMICS
from random_problems_base import (
    GeneratedProblem,
    choose_item,
    compute_logarithm,
    compute_quadrature,
    draw_log_uniform,
    draw_offset,
    draw_scale,
)

_FUNCTIONS = {name: getattr(np, name) for name in ("sin", "cos", "exp", "tanh", "sinh", "abs", "floor")}
_BIN_COUNTS = {1: (6, 400), 2: (5, 48), 3: (4, 12)}  # along each axis, by the number of CVs
_OPEN_END = 4.0  # approximates infinity: the quartic confinement makes the weight beyond it negligible


class Transform(NamedTuple):
    """A CV as a function of a reduced coordinate `{u}`."""

    formula: str
    find_preimages: Callable


_TRANSFORMS = [
    Transform("sinh({u})", np.arcsinh),
    Transform("exp({u})", np.log),
    Transform("1/(1 + exp(-2*{u}))", lambda s: np.log(s / (1 - s)) / 2),
    Transform("{u}**2", lambda s: np.r_[-np.sqrt(s), np.sqrt(s)]),
]


class Dimension(NamedTuple):
    """One CV, with the coordinates that it depends on."""

    description: str
    coordinates: dict
    reduced: str  # u, as a formula of those coordinates
    energy: str  # a formula of `{u}`
    cv: dict
    nodes: np.ndarray
    weights: np.ndarray  # (bin, node): the quadrature weight times the Boltzmann factor, where the node is in the bin


def evaluate_formula(formula, values):
    return eval(formula.format(u="u"), _FUNCTIONS | {"u": values})


def draw_profile(rng, amplitude, is_periodic):
    """Return a description, an energy in `{u}`, and breakpoints that resolve it."""
    height, phase = amplitude * rng.uniform(0.1, 1), rng.uniform(0, 6)
    if is_periodic:
        return "smooth", f"{height / 2}*cos({rng.integers(1, 4)}*{{u}} + {phase}) + {height / 4}*sin({{u}})", []
    energy = f"{height / 2}*({{u}}**2 - 1)**2 + {height * rng.uniform(-0.2, 0.2)}*{{u}} + 0.2*{{u}}**4"
    centre, size = rng.uniform(-0.9, 0.9), choose_item(rng, [-1, 1]) * draw_log_uniform(rng, 0.02, 2)
    width, offset = draw_log_uniform(rng, 1e-5, 1e-1), f"({{u}} - {centre})"
    features = {
        "step": f"{size / 2}*tanh({offset}/{width})",
        "jump": f"{size}*floor({offset}/10)",
        "cusp": f"{2 * size}*abs({offset})",
        "barrier": f"{abs(size)}*exp(-({offset}/{width})**2)",
    }
    if rng.random() < 0.55:
        return "smooth", energy, []
    name = choose_item(rng, list(features))
    return f"{name} of {size:.2g} over {width:.0e}", f"{energy} + {features[name]}", centre + width * np.arange(-8, 9)


def draw_dimension(rng, name, bin_count, amplitude, length):
    geometry = choose_item(rng, ["walls", "walls", "open", "open", "periodic", "radius"])
    origin = length * draw_offset(rng)
    reduced = f"(({name} - {origin})/{length})"
    description, energy, breakpoints = draw_profile(rng, amplitude, geometry == "periodic")
    low, high = -rng.uniform(1.1, 1.5), rng.uniform(1.1, 1.5)
    domain, power, transform, ends = (-_OPEN_END, _OPEN_END), 0, None, (low, high)
    if geometry == "periodic":
        domain = ends = (-np.pi, np.pi)
    elif geometry == "walls":
        domain = low, high
        ends = (low - 0.3, high + 0.2) if rng.random() < 0.2 else domain
    if geometry in ("walls", "periodic"):
        settings = {"min": origin + length * domain[0], "max": origin + length * domain[1]}
        coordinates = {name: settings | {"periodic": geometry == "periodic"}}
    else:
        coordinates = {name: {"start": origin + length * rng.uniform(-1, 1)}}
    if geometry == "radius":
        power, domain, ends = int(rng.integers(1, 3)), (0.0, _OPEN_END), (rng.uniform(0.1, 0.5), high)
        coordinates = {f"{name}_{index}": coordinates[name] for index in range(power + 1)}
        reduced = f"sqrt({' + '.join(f'(({coordinate} - {origin})/{length})**2' for coordinate in coordinates)})"
        cv = {"expression": reduced, "min": ends[0], "max": ends[1]}
    elif geometry != "periodic" and rng.random() < 0.35:
        transform = choose_item(rng, _TRANSFORMS)
        values = evaluate_formula(transform.formula, np.r_[ends, 0.0])
        ends = values.min(), values.max()
        cv = {"expression": transform.formula.format(u=reduced), "min": ends[0], "max": ends[1]}
    else:
        cv = {"expression": name, "min": origin + length * ends[0], "max": origin + length * ends[1]}
    edges = np.linspace(*ends, bin_count + 1)
    preimages = transform.find_preimages(edges) if transform else edges
    nodes, weights = compute_quadrature(np.r_[preimages, breakpoints, np.linspace(*domain, 65)].clip(*domain))
    indices = np.searchsorted(edges, evaluate_formula(transform.formula, nodes) if transform else nodes) - 1
    weights = weights * nodes**power * np.exp(-evaluate_formula(energy, nodes))
    description = f"{geometry} {transform.formula.format(u='u') if transform else 'u'} {bin_count} bins {description}"
    description += f" origin {origin / length:.0e}" * bool(origin)
    weights = weights * (indices == np.arange(bin_count)[:, None])
    return Dimension(description, coordinates, reduced, energy, cv | {"bins": bin_count}, nodes, weights)


def integrate_chain(dimensions, couplings):
    """Return the weight of each bin, where neighbouring dimensions are coupled by `coupling` * cos(u - v)."""
    weights = dimensions[0].weights
    for (first, second), coupling in zip(pairwise(dimensions), couplings, strict=True):
        transfer = np.exp(-coupling * np.cos(first.nodes[:, None] - second.nodes))
        weights = (weights @ transfer)[..., None, :] * second.weights
    return weights.sum(-1)


def generate_free_energy_problem(rng):
    cv_count = int(choose_item(rng, [1, 1, 1, 2, 2, 3]))
    method = choose_item(rng, ["abf"] * 6 + ["extended", "unbiased"] + ["tensor-abf"] * (cv_count > 1))
    amplitude = 1.5 if method == "unbiased" else draw_log_uniform(rng, 2, 30) / cv_count
    kT, length, offset = draw_scale(rng), draw_scale(rng), draw_offset(rng)
    bin_counts = [round(draw_log_uniform(rng, *_BIN_COUNTS[cv_count])) for _ in range(cv_count)]
    dimensions = [draw_dimension(rng, "xyz"[i], bins, amplitude, length) for i, bins in enumerate(bin_counts)]
    couplings = rng.uniform(-1, 1, cv_count - 1)
    coordinates = {name: settings for dimension in dimensions for name, settings in dimension.coordinates.items()}
    terms = [dimension.energy.format(u=dimension.reduced) for dimension in dimensions]
    for (first, second), coupling in zip(pairwise(dimensions), couplings, strict=True):
        terms.append(f"{coupling}*cos({first.reduced} - {second.reduced})")
    stiffness = draw_log_uniform(rng, 1e-2, 1e4) if rng.random() < 0.6 else 0.0
    if stiffness:  # a Gaussian coordinate, whose integral does not depend on the others
        coordinates["hidden"] = {"start": 0}
        terms.append(f"({stiffness**0.5}*hidden/{length} - sin({dimensions[0].reduced}))**2")
    dynamics = choose_item(rng, DYNAMICS)
    config = {
        "model": {
            "kind": "expression",
            "energy": f"{kT * offset} + {kT}*({' + '.join(terms)})",
            "coordinates": coordinates,
        },
        "dynamics": {"kind": dynamics, "temperature": kT},
        "cv": {f"s{index}": dimension.cv for index, dimension in enumerate(dimensions)},
        "method": {"kind": "abf", "extended": True} if method == "extended" else {"kind": method},
    }
    description = (
        f"{method} {dynamics} kT {kT:.0e} length {length:.0e} offset {offset:.0e} stiffness {stiffness:.0e} "
        f"amplitude {amplitude:.1f}: {'; '.join(dimension.description for dimension in dimensions)}"
    )
    return GeneratedProblem(description, config, compute_logarithm(integrate_chain(dimensions, couplings)))


def generate_entropy_problem(rng):
    """The volume below a sum of n terms |u|^p grows as E^(n/p)."""
    term_count, power = int(rng.integers(2, 13)), int(choose_item(rng, [1, 2, 2, 4]))
    unit, length, offset = draw_scale(rng), draw_scale(rng), draw_offset(rng)
    origin, bin_count = length * draw_offset(rng), round(draw_log_uniform(rng, 10, 200))
    stiffnesses = np.exp(rng.uniform(-2, 2, term_count))
    terms = [f"{k}*abs((x[{index}] - {origin})/{length})**{power}" for index, k in enumerate(stiffnesses)]
    empty_count, dynamics = int(choose_item(rng, [0, 0, 2])), choose_item(rng, DYNAMICS)
    edges = np.arange(-empty_count, bin_count + 1) * rng.uniform(5, 30) / bin_count
    low, high = unit * (offset + edges[[0, -1]])
    config = {
        "model": {
            "kind": "expression",
            "energy": f"{unit * offset} + {unit}*({' + '.join(terms)})",
            "coordinates": {"x": {"shape": [term_count], "start": origin + 0.3 * length}},
        },
        "dynamics": {"kind": dynamics},
        "cv": {"E": {"expression": "energy", "min": low, "max": high, "bins": len(edges) - 1}},
        "method": {"kind": "entropic"},
    }
    description = (
        f"entropic {dynamics} unit {unit:.0e} length {length:.0e} offset {offset:.0e} origin {origin / length:.0e}: "
        f"{term_count} terms of power {power}, {bin_count} bins, {empty_count} empty"
    )
    return GeneratedProblem(description, config, compute_logarithm(np.diff(edges.clip(0) ** (term_count / power))))
