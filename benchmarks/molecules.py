"""Molecules compared with GROMACS AWH and OpenMM, all in CPU seconds on one core.

usage: molecules.py forces | awh | dipeptide | steps | sizes | tetrapeptide

`awh` needs `gmx` on the PATH, and GNU time.
"""

import os
import subprocess
import sys
import tempfile
import time
from itertools import combinations
from pathlib import Path

import numpy as np
from measure import ROOT, compute_residuals, load_reference, report_metric, run_case
from peptides import build_peptide_pdb, create_context, create_molecule, create_system, sample_thermal_frames
from random_problems_molecules import generate_molecule_problem

import raysample
from raysample.config.run_spec import RunSpec
from raysample.config.settings import Config
from raysample.samplers.native.sampler import NativeSampler
from raysample.storage.runs import RunStore

AWH_STEPS = 1e7


def benchmark_forces():
    cases = [
        ("ALA", ["amber99sbildn.xml"]),
        ("SER ASP PRO", ["amber99sbildn.xml", "amber99_obc.xml"]),
        ("ALA GLY SER ALA", ["amber19-all.xml", "implicit/obc2.xml"]),
        ("ALA GLY ASP", ["charmm36.xml"]),
        ("SER PRO ALA ASP GLY", ["charmm36_2024.xml", "implicit/obc1.xml"]),
    ]
    for sequence, force_fields in cases:
        pdb_text = build_peptide_pdb(sequence, capped="charmm" not in force_fields[0])
        system, positions = create_system(pdb_text, *force_fields)
        model, (points, energies, gradients) = (
            create_molecule(pdb_text, system),
            sample_thermal_frames(system, positions, 16),
        )
        for precision, tolerance in (("single", 1e-4), ("double", 1e-8)):
            actual_energies, actual_gradients = model.compute_energies(points, precision)
            energy_error = abs(actual_energies - energies).max() / compute_rms(energies)
            force_error = (
                np.linalg.norm(actual_gradients - gradients, axis=1) / np.linalg.norm(gradients, axis=1)
            ).max()
            report_metric(f"{sequence}, {force_fields[0]}, {precision}: energy", energy_error, maximum=tolerance)
            report_metric("    forces", force_error, maximum=tolerance)


def compute_true_error(free_energy):
    return compute_rms(compute_residuals(free_energy, free_energy, load_reference("ala2").free_energy, 20)[0])


def run_dipeptide(*overrides):
    """Return the true RMS error, F(0 < phi < 120) - F(rest), the CPU seconds and the step count."""
    with run_case("ala2", *overrides) as run:
        status, difference = run.status(), float(run.difference({"phi": (0, 120)}).difference)
        return compute_true_error(run.free_energy().free_energy), difference, status["cpu_seconds"], status["steps"]


def measure_awh_errors(directory):
    """Return AWH's steps per second, and its true RMS error by step count."""
    script = ROOT / "benchmarks/peers/gromacs_awh/run.sh"
    user, _, system = subprocess.check_output([script, directory, str(int(AWH_STEPS))], text=True).split()[:3]
    subprocess.run(
        ["gmx", "-quiet", "awh", "-f", "md.edr", "-s", "md.tpr"], cwd=directory, check=True, capture_output=True
    )
    errors = {}
    for path in Path(directory).glob("awh_t*.xvg"):
        phi, psi, free_energy = np.loadtxt(path, comments=("#", "@"), usecols=range(3)).T
        errors[float(path.stem.removeprefix("awh_t")) / 0.002] = compute_true_error(free_energy[np.lexsort([psi, phi])])
    return AWH_STEPS / (float(user) + float(system)), dict(sorted(errors.items()))


def benchmark_awh():
    with tempfile.TemporaryDirectory() as directory:
        rate, errors = measure_awh_errors(directory)
    awh_steps = next((awh_steps for awh_steps, error in errors.items() if error <= 0.25), AWH_STEPS)
    report_metric("AWH: steps per second", rate)
    report_metric(f"AWH: seconds to an error of {errors[awh_steps]:.3f} kJ/mol", awh_steps / rate)
    _, _, seconds, step_count = run_dipeptide("stop={steps=1e8}")
    report_metric("steps per second, over AWH's", step_count / seconds / rate, minimum=70)
    for budget in (3e6, 4e6, 5e6, 6e6, 8e6, 1.1e7, 1.5e7):
        runs = np.array([run_dipeptide(f"seed={seed}", f"stop={{steps={budget},window=8}}") for seed in range(5)])
        if runs[:, 0].max() <= 0.25:
            break
    report_metric(f"seconds until all of 5 seeds have an error of at most {runs[:, 0].max():.3f}", runs[:, 2].mean())
    report_metric("AWH's seconds over those", awh_steps / rate / runs[:, 2].mean(), minimum=40)


def benchmark_dipeptide():
    timed_runs = np.array([run_dipeptide(f"seed={seed}", "stop.seconds=2") for seed in range(8)])
    report_metric("largest error of 8 seeds in 2 seconds, kJ/mol", timed_runs[:, 0].max(), maximum=0.25)
    converged_runs = np.array([run_dipeptide(f"seed={seed}") for seed in range(24)])
    report_metric("CPU seconds to stop by itself", np.median(converged_runs[:, 2]))
    report_metric("F(0 < phi < 120) - F(rest), mean of 24 seeds", converged_runs[:, 1].mean(), 9.0, 9.3)
    report_metric("    its standard deviation", converged_runs[:, 1].std(ddof=1))
    report_metric("    fraction within 0.15 of 9.15", np.mean(abs(converged_runs[:, 1] - 9.15) <= 0.15), minimum=0.95)


def measure_step_error(config, step_count):
    """Return the RMS error in kT at the default step, estimated from a run at half that step, and its noise."""
    step, results = RunSpec(config.apply_overrides(["stop={steps=1}"])).dynamics.fixed_step, []
    for step_size in (step, step / 2):
        with tempfile.TemporaryDirectory() as directory:
            overrides = [f"dynamics.step={step_size}", f"stop={{steps={step_count}}}", "seed=1"]
            run = raysample.run(config.apply_overrides(overrides), Path(directory, "run"), local=True, actors=1)
            estimate = RunStore(run.location).load_checkpoint().estimate
        results.append(estimate.log_weight)
    is_covered = estimate.compute_window_mask(results[1], 10) & np.isfinite(results[0][0])
    first, second = (logs[:, is_covered] - logs[:, is_covered].mean(1, keepdims=True) for logs in results)
    noise = np.hypot(compute_rms(estimate.compute_error(first)), compute_rms(estimate.compute_error(second)))
    return np.sqrt(max(compute_rms(first[0] - second[0]) ** 2 - noise**2, 0)) / 0.75, noise / 0.75


def benchmark_step_error():
    cases = {"alanine dipeptide": (Config.load(ROOT / "configs/ala2.toml", ["cv.phi.bins=24", "cv.psi.bins=24"]), 2e8)}
    cases["Na-Cl distance"] = Config.load(ROOT / "benchmarks/cases/ion_pair.toml"), 1e9
    for seed in range(6):
        chain = generate_molecule_problem(np.random.default_rng(seed))
        cases[chain.description] = Config.from_dict(chain.config, chain.files), 4e8
    for name, case in cases.items():
        error, noise = measure_step_error(*case)
        report_metric(f"{name}: step error, kT", error, maximum=0.01)
        report_metric("    noise of the comparison", noise)


def measure_max_rate(run_steps):
    """Return the best of three step rates. `run_steps` takes an iteration count and returns the steps performed."""
    count, rates = 1, []
    while len(rates) < 3:
        start_time = time.process_time()
        step_count = run_steps(count)
        seconds = time.process_time() - start_time
        rates, count = ([*rates, step_count / seconds], count) if seconds > 0.3 else (rates, 2 * count)
    return max(rates)


def measure_native_rate(pdb_text, force_fields):
    """Return the step rate of one register of walkers under ABF on two dihedrals, and the compile seconds."""
    table = {
        "model": {"kind": "molecule", "structure": "pdb", "forcefield": force_fields},
        "dynamics": {"kind": "langevin", "temperature": 300},
        "cv": {"phi": {"dihedral": ["1:C", "2:N", "2:CA", "2:C"]}, "psi": {"dihedral": ["2:N", "2:CA", "2:C", "3:N"]}},
        "method": {"kind": "abf"},
        "run": {"walkers": 16},
    }
    with tempfile.TemporaryDirectory() as os.environ["RAYSAMPLE_CACHE"]:
        run_spec, start_time = RunSpec(Config.from_dict(table, {"pdb": pdb_text})), time.process_time()
        sampler, compile_seconds = NativeSampler(run_spec), time.process_time() - start_time
    sampler.load_state([0], None)
    sampler.set_groups([0])
    sampler.set_bias(run_spec.create_initial_bias())
    return measure_max_rate(
        lambda sweep_count: sampler.run_steps(sweep_count) or sweep_count * run_spec.dynamics.steps_per_sweep * 16
    ), compile_seconds


def measure_openmm_rate(pdb_text, force_fields):
    """Return the unbiased step rate on the faster of OpenMM's Reference and CPU platforms."""
    system, positions = create_system(pdb_text, *force_fields)
    contexts = create_context(system, positions), create_context(system, positions, "CPU", Threads="1")
    return max(
        measure_max_rate(lambda step_count, c=context: c.getIntegrator().step(step_count) or step_count)
        for context in contexts
    )


def benchmark_sizes():
    print(f"{'atoms':>6}{'':10}{'steps/s':>10}{'OpenMM':>10}{'ratio':>8}{'compile s':>11}")
    for residue_count in (1, 4, 9, 29, 98):
        pdb_text = build_peptide_pdb("ALA " * residue_count, relaxing_steps=20)
        # OpenMM is far faster with its built-in OBC force than with the custom one.
        for name, force_fields in (("vacuum", []), ("solvent", ["amber99_obc.xml"])):
            rate, compile_seconds = measure_native_rate(pdb_text, ["amber99sbildn.xml", *force_fields])
            openmm_rate = measure_openmm_rate(pdb_text, ["amber99sbildn.xml", *force_fields])
            print(
                f"{12 + 10 * residue_count:6}  {name:8}{rate:10.3g}{openmm_rate:10.3g}"
                f"{rate / openmm_rate:8.1f}{compile_seconds:11.1f}",
                flush=True,
            )


def compare_profiles(first, second):
    """Return the differences within 20 kJ/mol of the minimum, and their standard errors."""
    return compute_residuals(first.free_energy, np.hypot(first.error, second.error), second.free_energy, 20)


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def benchmark_tetrapeptide():
    """Compare tensor ABF between seeds, and with plain ABF on one residue, which estimates from the torque."""
    names, profiles = [f"{angle}{residue}" for residue in range(2, 6) for angle in ("phi", "psi")], []
    for seed in (1, 2, 3):
        with run_case("ala4", f"seed={seed}") as run:
            profiles.append({name: run.free_energy(name) for name in names})
            status = run.status()
        cost = f"{status['steps']:.2g} steps and {status['cpu_seconds']:.0f} s"
        report_metric(f"seed {seed}, {status['state']} in {cost}: error, kJ/mol", status["error"], maximum=0.5)
        max_error = max(profile.error.where(profile.free_energy < 20).max() for profile in profiles[-1].values())
        report_metric("    largest of any bin within 20 kJ/mol", float(max_error))
    report_agreement("between seeds", [(a[name], b[name]) for a, b in combinations(profiles, 2) for name in names])
    cv = "phi3={dihedral=['2:C','3:N','3:CA','3:C'],bins=36},psi3={dihedral=['3:N','3:CA','3:C','4:N'],bins=36}"
    with run_case("ala4", "seed=4", "method.kind=abf", f"cv={{{cv}}}", "stop={steps=3e7,window=8}") as run:
        for name in ("phi3", "psi3"):
            # One profile has few degrees of freedom, so its limit is wider.
            report_agreement(
                f"of {name} from plain ABF",
                [(profile_set[name], run.free_energy(name)) for profile_set in profiles],
                1.6,
            )


def report_agreement(label, pairs, max_score=1.3):
    differences, errors = np.hstack([compare_profiles(*pair) for pair in pairs])
    report_metric(f"RMS difference {label}, kJ/mol", compute_rms(differences))
    report_metric("    in standard errors", compute_rms(differences / errors), maximum=max_score)
    report_metric("    fraction within two", np.mean(abs(differences) <= 2 * errors))


if __name__ == "__main__":
    parts = {
        "forces": benchmark_forces,
        "awh": benchmark_awh,
        "dipeptide": benchmark_dipeptide,
        "steps": benchmark_step_error,
        "sizes": benchmark_sizes,
        "tetrapeptide": benchmark_tetrapeptide,
    }
    parts[sys.argv[1]]() if sys.argv[1:] and sys.argv[1] in parts else sys.exit(__doc__)
