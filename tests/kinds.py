"""One config for each kernel variant, and an assertion that GPU and CPU kernels agree on it."""

import numpy as np
from harness import ROOT
from peptides import build_peptide_pdb

from raysample.config.run_spec import RunSpec
from raysample.config.settings import Config
from raysample.lanes.cpu import kernel
from raysample.lanes.cuda.plan import WARP_SIZE
from raysample.samplers.native.sampler import NativeSampler

_DYNAMICS = "metropolis", "overdamped", "langevin", "zigzag", "bouncy"
_AUTO_TUNING_OVERRIDES = "dynamics.step=", "dynamics.friction="
_METHODS = {
    "abf": ("mueller",),
    "extended-abf": ("mueller", "method.extended=true"),
    "tensor-abf": ("torus", "method={kind='tensor-abf'}"),
    "unbiased": ("mueller", "method={kind='unbiased'}"),
    "entropic": ("duffing",),
    "anneal": ("duffing_anneal",),
}
_MIN_WALKER_COUNT = 8
_NON_ADDITIVE_PREFIXES = "log_", "list_", "fresh_"
_LATTICES = "ising32", "potts16", "spin_glass", "spin_glass_anneal"
KERNEL_CASES = {
    **{path.stem: (path.stem,) for path in sorted((ROOT / "configs").glob("*.toml"))},
    **{
        f"{name}-{kind}": (*case, *_AUTO_TUNING_OVERRIDES, f"dynamics.kind={kind}")
        for name, case in _METHODS.items()
        for kind in _DYNAMICS
    },
    **{f"{name}-glauber": (name, "dynamics.kind=glauber") for name in _LATTICES},
    "ising-unbiased": ("ising32", "method={kind='unbiased'}", "dynamics.temperature=3"),
    "no-cv": ("mueller", "method={kind='unbiased'}", "cv={}", "observables={u='energy'}"),
    "ala2-extended": ("ala2", "method.extended=true"),
    "ala2-tensor": ("ala2", "method={kind='tensor-abf'}"),
    "ala2-unbiased": ("ala2", "method={kind='unbiased'}"),
    "ala2-anneal": ("ala2", "method={kind='anneal'}", "cv={}", "stop={steps=1e6}"),
    **{f"{name}-double": (name, "run.precision=double") for name in ("mueller", "ising32", "ala2")},
}


def create_run_spec(kind, *overrides):
    name, *case_overrides = KERNEL_CASES[kind]
    return RunSpec(Config.load(ROOT / "configs" / f"{name}.toml", ["seed=1", *case_overrides, *overrides]))


def create_peptide_run_spec(residue_count, has_solvent, *overrides):
    """Set up ABF on two dihedrals of capped polyalanine, which has 12 + 10 * `residue_count` atoms."""
    force_field = ["amber99sbildn.xml", *["amber99_obc.xml"] * has_solvent]
    table = {
        "model": {"kind": "molecule", "structure": "pdb", "forcefield": force_field},
        "dynamics": {"kind": "langevin", "temperature": 300},
        "cv": {"phi": {"dihedral": ["1:C", "2:N", "2:CA", "2:C"]}, "psi": {"dihedral": ["2:N", "2:CA", "2:C", "3:N"]}},
        "method": {"kind": "abf"},
    }
    config = Config.from_dict(table, {"pdb": build_peptide_pdb("ALA " * residue_count, relaxing_steps=20)})
    return RunSpec(config.apply_overrides(overrides))


def create_sampler(run_spec, gpu_index, group_ids):
    sampler = NativeSampler(run_spec, gpu_index)
    sampler.load_state([1], None)
    sampler.set_groups(group_ids)
    sampler.set_bias(run_spec.create_initial_bias())
    return sampler


def assert_gpu_matches_cpu(kind, monkeypatch, *overrides):
    """With the same random streams and block width, two sweeps on a GPU and on a CPU differ only by rounding.

    Rounding occasionally changes an acceptance, so a few walkers may diverge. The last warp is partially filled.
    """
    if create_run_spec(kind, *overrides).gpu_threads_per_walker > 1:
        # Padding lanes on the CPU would be counted as attempted moves.
        walker_count = width = max(kernel.get_lanes_per_register(), _MIN_WALKER_COUNT)
    else:
        walker_count, width = 56, WARP_SIZE
    monkeypatch.setattr(kernel, "_select_lane_count", lambda *args: width)
    outcomes = []
    for gpu_index, device in ((None, "cpu"), (0, "cuda")):
        sampler = create_sampler(
            create_run_spec(kind, *overrides, f"run.walkers={walker_count}", f"run.device={device}"),
            gpu_index,
            [0, 1, 2],
        )
        # A GPU may tally only the last sweep of a launch.
        for sweep_count in (2,) if sampler.run_spec.gpu_method.tally_interval == 1 else (1, 1):
            sampler.run_steps(sweep_count)
        state, samples = sampler.save_state(), sampler.take_samples()
        sums = {
            name: np.atleast_2d(rows)
            for name, rows in samples.accumulators.items()
            if not name.startswith(_NON_ADDITIVE_PREFIXES)
        }
        outcomes.append((state, sums | {"grouped": samples.rows}, samples.min_energy_state[0]))
    (cpu_state, cpu_sums, cpu_min_energy), (state, sums, min_energy) = outcomes
    is_close = [
        np.isclose(state[name], rows, 1e-2, 1e-3 * abs(rows).max(initial=0)) for name, rows in cpu_state.items()
    ]
    diverged_fraction = 1 - np.hstack(is_close).all(1).mean()
    assert diverged_fraction < 0.1
    for name, rows in cpu_sums.items():
        tolerance = (1e-2 + 4 * diverged_fraction) * abs(rows).sum(0) + 1e-6
        assert (abs(sums[name].sum(0) - rows.sum(0)) <= tolerance).all(), name
    np.testing.assert_allclose(min_energy, cpu_min_energy, 1e-3 + 4 * diverged_fraction)
