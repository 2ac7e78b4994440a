"""Cooling schedules at equal step counts, the relaxation time in eq. (26), and the capacity of a Hopfield network."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import ROOT, load_reference, report_metric, run_case

from raysample import Config
from raysample.config.run_spec import RunSpec
from raysample.formats.csv import format_csv
from raysample.samplers.native.sampler import NativeSampler

DETERMINISTIC = "run.deterministic=true"
GROUND_ENERGIES = {"duffing": -27.725425, "lj13": -44.326801}
STEPS_PER_WALKER = {"duffing": (2_000, 8_000, 32_000), "lj13": (2_000, 8_000, 32_000)}
WALKER_COUNT, SEED_COUNTS = 384, {"duffing": 6, "lj13": 2}
BATCH_COUNT, TIME_STEP, COARSE_TIME_STEP = 8, 5e-5, 0.01


def benchmark_ground_states(directory):
    with run_case("duffing_anneal") as run:
        history, status = run.history(), run.status()
        report_metric("duffing_anneal: seconds", status["sampling_seconds"], maximum=3.1)
        report_metric("  steps/s", status["steps"] / status["sampling_seconds"])
        report_metric(
            "  minimum, above the ground state", abs(run.minimum().energy - GROUND_ENERGIES["duffing"]), maximum=1e-5
        )
        min_rate_temperature = history.temperature[history.cooling_rate.argmin("assessment")]
        report_metric("  temperature of the lowest rate", min_rate_temperature, minimum=2.5, maximum=2.8)
    with run_case("lj13_anneal") as run:
        report_metric(
            "lj13_anneal: minimum, above the ground state",
            abs(run.minimum().energy - GROUND_ENERGIES["lj13"]),
            maximum=1e-5,
        )


def benchmark_schedules(directory):
    for case, ground_energy in GROUND_ENERGIES.items():
        thermo_path = directory / f"{case}.csv"
        with run_case(case, DETERMINISTIC, "stop={steps=1e8}") as run:
            thermo_path.write_text(format_csv(run.thermo()))
        print(f"{case}: fraction of {SEED_COUNTS[case] * WALKER_COUNT} walkers that end in the ground state, ± error")
        print(
            f"{'steps/walker':>14}" + "".join(f"{name:>16}" for name in ("response", "entropic", "linear", "geometric"))
        )
        for step_count in STEPS_PER_WALKER[case]:
            cells = []
            for schedule in ("response", thermo_path, "linear", "geometric"):
                fractions = []
                for seed in range(SEED_COUNTS[case]):
                    overrides = (
                        f"seed={seed}",
                        f"run.walkers={WALKER_COUNT}",
                        f"stop={{steps={step_count * WALKER_COUNT}}}",
                    )
                    with run_case(f"{case}_anneal", DETERMINISTIC, f"method.schedule='{schedule}'", *overrides) as run:
                        is_ground_state = abs(run.minimum().energy - ground_energy) < 1e-4
                        fractions.append(float(run.history().best_share[-1] * is_ground_state))
                fraction = np.mean(fractions)
                cells.append(
                    f"{fraction:.3f} ± {np.sqrt(fraction * (1 - fraction) / SEED_COUNTS[case] / WALKER_COUNT):.3f}"
                )
            print(f"{step_count:>14}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


def create_overdamped_sampler(kT_high, kT_low, time_step, stage, state):
    """Stage 1 runs at `kT_high`, and stage -1 at `kT_low`."""
    dynamics = f"dynamics={{kind='overdamped', temperature={kT_high}, step={time_step}}}"
    overrides = dynamics, f"method.final_temperature={kT_low}", "run.walkers=8192"
    sampler = NativeSampler(RunSpec(Config.load(ROOT / "configs" / "duffing_anneal.toml", overrides)))
    sampler.load_state([0], state, keep_streams=True)
    sampler.set_groups([0])
    sampler.set_bias(
        sampler.run_spec.create_initial_bias()
        | {"stage": np.array([stage % len(sampler.run_spec.method.stage_temperatures)])}
    )
    return sampler


def measure_energy_drops(kT_high, kT_low, time_step, state, duration):
    """Return times, and the drop in mean energy at each: for all walkers, then with each batch left out.

    A cooled and an uncooled copy of the walkers use the same random streams, which cancels most of the noise.
    """
    samplers = [create_overdamped_sampler(kT_high, kT_low, time_step, stage, state) for stage in (1, -1)]
    model, sweep_time, drops = samplers[0].run_spec.model, samplers[0].run_spec.dynamics.steps_per_sweep * time_step, []
    sweep_counts = np.unique(np.geomspace(1, duration / sweep_time, 60).round().astype(int))
    for sweep_count in np.diff(sweep_counts, prepend=0):
        for sampler in samplers:
            sampler.run_steps(sweep_count)
        uncooled, cooled = (
            model.evaluate_formula(model.formulae["energy"], sampler.save_state()["position"].astype(float))
            for sampler in samplers
        )
        batch_means = (uncooled - cooled).reshape(BATCH_COUNT, -1).mean(1)
        drops.append([batch_means.mean(), *(batch_means.sum() - batch_means) / (BATCH_COUNT - 1)])
    return sweep_counts * sweep_time, np.array(drops)


def benchmark_relaxation(directory):
    reference = load_reference("duffing_thermo").set_index("temperature")
    print("duffing under overdamped dynamics: relaxation times of the energy after a step of 0.1 in temperature")
    print(f"{'temperature':>14}{'TC/D':>10}{'initial slope':>20}{'decay to 1/e':>20}")
    for kT_high, kT_low, burn_in_time, duration in ((5.0, 4.9, 10, 0.3), (2.7, 2.6, 300, 60.0), (1.2, 1.1, 50, 0.1)):
        initial_state = {"position": np.full((1, 10), 2.6), "velocity": np.zeros((1, 10)), "cooling": np.zeros((1, 5))}
        sampler = create_overdamped_sampler(kT_high, kT_low, COARSE_TIME_STEP, 1, initial_state)
        steps_per_sweep = sampler.run_spec.dynamics.steps_per_sweep
        sampler.run_steps(round(burn_in_time / COARSE_TIME_STEP / steps_per_sweep))
        total_drop = reference.energy[kT_high] - reference.energy[kT_low]
        (first_time,), (first_drop,) = measure_energy_drops(
            kT_high, kT_low, TIME_STEP, sampler.save_state(), steps_per_sweep * TIME_STEP
        )
        times, drops = measure_energy_drops(
            kT_high, kT_low, max(TIME_STEP, duration / 3e4), sampler.save_state(), duration
        )
        decay_times = [
            np.interp(1 - 1 / np.e, np.maximum.accumulate(f / total_drop), times, right=np.nan) for f in drops.T
        ]
        slope_times = first_time * total_drop / first_drop
        cells = [f"{t[0]:.3f} ± {np.std(t[1:]) * (BATCH_COUNT - 1) ** 0.5:.3f}" for t in (slope_times, decay_times)]
        estimate = 1 / reference.cooling_rate[[kT_high, kT_low]].mean()
        print(f"{kT_high:>14}{estimate:>10.3f}" + "".join(f"{cell:>20}" for cell in cells), flush=True)


def benchmark_capacity(directory, spin_count=500):
    for pattern_count in (25, 50, 70, 100):
        patterns_path, couplings_path = (
            directory / f"patterns{pattern_count}.txt",
            directory / f"learnt{pattern_count}.csv",
        )
        np.savetxt(
            patterns_path, np.random.default_rng(pattern_count).choice([-1, 1], (pattern_count, spin_count)), "%d"
        )
        overrides = DETERMINISTIC, f"method.patterns='{patterns_path}'", "method.noise=0.15"
        with run_case("hebbian", f"model.size={spin_count}", *overrides) as run:
            couplings_path.write_text(format_csv(run.couplings()))
            print(f"{pattern_count / spin_count:g} patterns per spin: {run.status()['message']}")
            report_metric("  lessons", run.history().lesson[-1])
            report_metric("  CPU seconds", run.status()["cpu_seconds"])
        network = f"model={{kind='hopfield', couplings='{couplings_path}'}}"
        with run_case("recall", network, "seed=2", "dynamics.temperature=1", *overrides) as run:
            overlaps = run.overlaps().overlap
            report_metric(
                "  recall from the exported couplings: mean overlap",
                overlaps.mean(),
                maximum=0.6 * (pattern_count >= 100),
            )
            report_metric("  lowest overlap", overlaps.min(), minimum=0.95 * (pattern_count == 25))


def main():
    parts = {
        "ground_states": benchmark_ground_states,
        "schedules": benchmark_schedules,
        "relaxation": benchmark_relaxation,
        "capacity": benchmark_capacity,
    }
    with tempfile.TemporaryDirectory() as directory:
        for name in sys.argv[1:] or parts:
            parts[name](Path(directory))


if __name__ == "__main__":
    main()
