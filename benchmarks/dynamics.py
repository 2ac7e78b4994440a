"""ABF under each dynamics, compared with Colvars if LAMMPS's `lmp` is on PATH (conda-forge's `lammps` has both)."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from measure import (
    DEFAULT_DYNAMICS_OVERRIDES,
    DYNAMICS,
    ROOT,
    compute_residuals,
    load_reference,
    measure_step_rate,
    report_metric,
    score_seeds,
)

COLVARS_STEPS, COLVARS_FRAME_STEPS = 4_000_000, 50_000


def measure_colvars():
    """Return Colvars' steps per second, and its error in kT after each frame of its history."""
    with tempfile.TemporaryDirectory() as directory:
        script = ROOT / "benchmarks/peers/colvars_abf/run.sh"
        subprocess.run(
            [script, directory, str(COLVARS_STEPS), "1", "1", "10", str(COLVARS_FRAME_STEPS)],
            check=True,
            capture_output=True,
        )
        user, _, system, *_ = Path(directory, "time.txt").read_text().split()
        corners = (
            np.loadtxt(Path(directory, "mb.hist.pmf"))[:, 2].reshape(-1, 65, 65)[
                -COLVARS_STEPS // COLVARS_FRAME_STEPS :
            ]
            / 15
        )
    centres = (corners[:, 1:, 1:] + corners[:, 1:, :-1] + corners[:, :-1, 1:] + corners[:, :-1, :-1]) / 4
    expected = load_reference("mueller").free_energy / 15
    return COLVARS_STEPS / (float(user) + float(system)), np.array(
        [compute_residuals(c, c, expected, 10)[0].std() for c in centres]
    )


def main():
    rates = {
        kind: measure_step_rate("mueller", f"dynamics.kind={kind}", *DEFAULT_DYNAMICS_OVERRIDES, seconds=3)
        for kind in DYNAMICS
    }
    for kind in DYNAMICS:
        report_metric(f"{kind}: mueller, steps/s", rates[kind])
        report_metric("  cost per step, relative to langevin", rates["langevin"] / rates[kind], maximum=3)
        for case in ("mueller", "torus", "shell"):
            score = score_seeds(case, 5, f"dynamics.kind={kind}", *DEFAULT_DYNAMICS_OVERRIDES)
            report_metric(f"  {case} until it stops, kT", score.rms_error, maximum=0.03)
            report_metric("    CPU seconds", score.cpu_seconds, maximum=5)
    if shutil.which("lmp"):
        colvars_rate, errors = measure_colvars()
        report_metric("Colvars: mueller, steps/s", colvars_rate)
        report_metric("  langevin, speedup over Colvars", rates["langevin"] / colvars_rate, minimum=1000)
        report_metric(
            "  CPU seconds to 0.1 kT",
            (np.argmax(errors < 0.1) + 1) * COLVARS_FRAME_STEPS / colvars_rate if errors.min() < 0.1 else np.inf,
        )
        report_metric(f"  error after {COLVARS_STEPS / colvars_rate:.0f} s, kT", errors[-1])


if __name__ == "__main__":
    main()
