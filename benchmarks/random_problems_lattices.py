"""Random lattices: small ones by enumeration, and strips of a spin glass by transfer matrix."""

import numpy as np
from exact import create_square_bonds, enumerate_states
from random_problems_base import GeneratedProblem, choose_item, compute_logarithm, draw_scale


def create_lattice_config(rng, model, cv, temperature=None):
    return {
        "model": model | {"couplings": "bonds.txt"},
        "dynamics": {"kind": choose_item(rng, ["metropolis", "glauber"]), "temperature": temperature},
        "cv": cv,
        "method": {"kind": "unbiased" if temperature else "entropic"},
    }


def format_bonds(bonds, couplings):
    return {"bonds.txt": "".join(f"{i} {j} {float(value)}\n" for (i, j), value in zip(bonds, couplings, strict=True))}


def generate_enumerated_problem(rng):
    state_count = int(choose_item(rng, [2, 2, 2, 3]))
    shape = choose_item(rng, [(4, 4), (3, 5), (3, 6), (17,)]) if state_count == 2 else (3, 3)
    bonds, site_count, unit = np.array(create_square_bonds(*shape)), int(np.prod(shape)), draw_scale(rng)
    is_gaussian = rng.random() < 0.4
    if is_gaussian:
        couplings, field = rng.normal(size=len(bonds)), rng.normal() / 2
    else:
        couplings, field = rng.choice([-2, -1, -1, 1, 1, 1], len(bonds)), int(choose_item(rng, [0, 0, 1]))
    states = enumerate_states(site_count, state_count)
    agreements, first_counts = states[:, bonds[:, 0]] == states[:, bonds[:, 1]], (states == 0).sum(1)
    model = {"shape": list(shape), "field": unit * field}
    if state_count == 2:
        model["kind"] = "ising"
        energies = -(2.0 * agreements - 1) @ couplings - field * (2 * first_counts - site_count)
    else:
        model |= {"kind": "potts", "states": state_count}
        energies = -(agreements @ couplings) - field * first_counts
    if rng.random() < 0.25:
        temperature = rng.uniform(4, 8)
        config = create_lattice_config(rng, model, {"M": {"expression": "magnetization"}}, unit * temperature)
        weights = np.bincount(first_counts, np.exp(-energies / temperature))
    else:
        # Random margins keep every level off the edges of the bins.
        bounds = energies.min() - rng.uniform(0.1, 3), energies.max() + rng.uniform(0.1, 3)
        bin_count = int(rng.integers(8, 60))
        cv = {"E": {"expression": "energy", "min": unit * bounds[0], "max": unit * bounds[1], "bins": bin_count}}
        weights = np.histogram2d(energies, first_counts, (bin_count, site_count + 1), (bounds, (0, site_count)))[0]
        if rng.random() < 0.3:
            cv["M"] = {"expression": "magnetization"}
        config, weights = create_lattice_config(rng, model, cv), weights if "M" in cv else weights.sum(1)
    description = (
        f"{config['method']['kind']} {config['dynamics']['kind']} {model['kind']} {shape} unit {unit:.0e} "
        f"{'Gaussian' if is_gaussian else 'integer'} couplings, field {field:.1g}: {weights.shape} bins"
    )
    return GeneratedProblem(description, config, compute_logarithm(weights), format_bonds(bonds, unit * couplings))


def count_strip_states(axial_couplings, ring_couplings):
    """Count the states of an Ising strip by their number of unsatisfied bonds.

    Only the width is periodic. `axial_couplings` is (row - 1, column) and `ring_couplings` is (row, column), each ±1.
    """
    spins = 1 - 2 * enumerate_states(ring_couplings.shape[1], 2).astype(int)
    counts = np.zeros((len(spins), axial_couplings.size + ring_couplings.size + 1))
    for row, couplings in enumerate(ring_couplings):
        if row:
            unsatisfied = (spins[:, None] * spins * axial_couplings[row - 1] < 0).sum(-1)
            counts = sum((unsatisfied == n) @ np.roll(counts, n, 1) for n in range(ring_couplings.shape[1] + 1))
        else:
            counts[:, 0] = 1
        for index, n in enumerate((spins * np.roll(spins, -1, 1) * couplings < 0).sum(1)):
            counts[index] = np.roll(counts[index], n)
    return counts.sum(0)


def generate_strip_problem(rng, max_length=24):
    length, width = int(rng.integers(6, max_length + 1)), int(rng.integers(3, 7))
    axial_couplings, ring_couplings = (rng.choice([-1, 1], (rows, width)) for rows in (length - 1, length))
    sites = np.arange(length * width).reshape(length, width)
    bonds = np.c_[np.r_[sites[:-1], sites].ravel(), np.r_[sites[1:], np.roll(sites, -1, 1)].ravel()]
    config = create_lattice_config(rng, {"kind": "ising", "shape": [length, width]}, {"E": {"expression": "energy"}})
    description = f"entropic {config['dynamics']['kind']} spin glass of {length} x {width}"
    files = format_bonds(bonds, np.r_[axial_couplings, ring_couplings].ravel())
    return GeneratedProblem(
        description, config, compute_logarithm(count_strip_states(axial_couplings, ring_couplings)), files
    )
