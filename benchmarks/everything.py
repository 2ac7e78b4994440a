"""Every model, dynamics and method, at its default size and at ten times that, compared with other programs.

Each case samples for two seconds in four modes, which cover all pairs of the options CLI or API, --local or Ray, and
cold or warm cache. Each cell is the overhead: the seconds spent outside sampling.
Arguments select cases. It needs a C compiler; Colvars (lmp) and GROMACS (gmx) are timed if they are on PATH.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from dynamics import measure_colvars
from measure import DEFAULT_DYNAMICS_OVERRIDES, DYNAMICS, ROOT, measure_c_step_rate, report_metric
from molecules import measure_awh_errors
from peptides import build_peptide_pdb
from rotors import Rotors

import raysample

SAMPLING_SECONDS = 2
COMMAND = sys.executable, "-m", "raysample"
API_SCRIPT = (
    "import sys, raysample; raysample.run(*sys.argv[2:4], local=sys.argv[1] == '1', actors=1, overrides=sys.argv[4:])"
)
MODES = {"CLI local cold": (1, 1, 1), "CLI Ray warm": (1, 0, 0), "API local warm": (0, 1, 0), "API Ray cold": (0, 0, 1)}


def format_toml(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}={format_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value)


def create_chain_overrides(angle_count):
    return [
        f"{key}={format_toml(table)}"
        for key, table in Rotors.create_chain(angle_count).create_config().items()
        if key in ("model", "cv")
    ]


def create_cases(directory):
    """Return for each case its example, its base overrides, and the overrides of each larger variant."""
    Path(directory, "long.pdb").write_text(build_peptide_pdb("ALA " * 21))
    np.savetxt(Path(directory, "long.txt"), np.random.default_rng(0).choice([-1, 1], (6, 1000)), "%d")
    bin_overrides = ["cv.x.bins=202", "cv.y.bins=202"]
    cluster_overrides = ["model.coordinates.x={shape=[40,3], min=-3.5, max=3.5}", "model.parameters.radius=3"]
    peptide_overrides = [f"model.structure={directory}/long.pdb", "cv.psi.dihedral=['2:N','2:CA','2:C','3:N']"]
    dynamics_overrides = {kind: [*DEFAULT_DYNAMICS_OVERRIDES, f"dynamics.kind={kind}"] for kind in DYNAMICS}
    oscillator_overrides = ["model.size=100", "cv.E.min=0", "cv.E.max=1200"]
    spin_overrides = ["model.size=1000", f"method.patterns={directory}/long.txt"]
    return {
        "langevin": ("mueller", DEFAULT_DYNAMICS_OVERRIDES, {"10 × bins": bin_overrides}),
        "overdamped": ("mueller", dynamics_overrides["overdamped"], {"10 × walkers": ["run.walkers=640"]}),
        "zigzag": ("shell", ["dynamics.kind=zigzag"], {"10 × bins": ["cv.r.bins=600"]}),
        "bouncy-unbiased": (
            "mueller",
            [*dynamics_overrides["bouncy"], "method.kind=unbiased"],
            {"10 × bins": bin_overrides},
        ),
        "abf": (
            "rotors8",
            [*create_chain_overrides(2), "method.kind=abf"],
            {"A third CV: 48 × bins": create_chain_overrides(3)},
        ),
        "duffing": (
            "duffing",
            [],
            {"10 × coordinates": oscillator_overrides, "10 × seconds": [f"stop.seconds={10 * SAMPLING_SECONDS}"]},
        ),
        "ising": ("ising32", [], {"10 × sites": ["model.shape=[100,100]"]}),
        "potts": ("potts16", [], {"10 × sites": ["model.shape=[50,50]"]}),
        "python": ("lj13", [], {"10 × pairs": [*cluster_overrides, "cv.E.min=-180", "cv.E.max=-90"]}),
        "tensor": ("rotors8", create_chain_overrides(4), {"10 × CVs": create_chain_overrides(40)}),
        "molecule": ("ala2", [], {"10 × atoms": peptide_overrides}),
        "anneal": ("duffing_anneal", [], {"10 × coordinates": ["model.size=100"]}),
        "hebbian-glauber": ("hebbian", ["method.trials=2000"], {"10 × spins": spin_overrides}),
    }


def time_command(arguments, cache, expected_status=0, **options):
    """Return the command's wall time in seconds, and its peak memory in MB."""
    start_time, environment = time.perf_counter(), os.environ | {"RAYSAMPLE_CACHE": str(cache)}
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, arguments)), env=environment, stdout=log, stderr=log, **options)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        if os.waitstatus_to_exitcode(status) != expected_status:
            raise RuntimeError(log.read().decode()[-2000:])
    return time.perf_counter() - start_time, usage.ru_maxrss / 1e3


def format_overrides(overrides):
    return [argument for override in overrides for argument in ("--set", override)]


def measure_row(example, overrides):
    config, overrides = ROOT / "configs" / f"{example}.toml", [f"stop={{seconds={SAMPLING_SECONDS}}}", *overrides]
    cells, peaks, rates = [], [], []
    with tempfile.TemporaryDirectory() as directory:
        cache = Path(directory, "cache")
        for mode, (uses_cli, local, is_cold) in MODES.items():
            location = Path(directory, mode)
            if is_cold:
                shutil.rmtree(cache, ignore_errors=True)
            command = [
                *COMMAND,
                "run",
                config,
                "--out",
                location,
                "--actors=1",
                *["--local"] * local,
                *format_overrides(overrides),
            ]
            seconds, peak_memory = time_command(
                command if uses_cli else [sys.executable, "-c", API_SCRIPT, local, config, location, *overrides], cache
            )
            status = raysample.open_run(location).status()
            cells.append(seconds - status["sampling_seconds"])
            peaks.append(peak_memory)
            rates.append(status["steps"] / status["sampling_seconds"])
        budget_option = f"--set=stop.seconds={status['sampling_seconds'] + 0.5}"
        seconds, _ = time_command([*COMMAND, "resume", location, "--local", budget_option], cache)
        cells.append(seconds - raysample.open_run(location).status()["sampling_seconds"] + status["sampling_seconds"])
        export_names = {"anneal": "thermo", "hebbian": "couplings", "entropic": "entropy"}
        kind = raysample.Config.load(config, overrides).method.kind
        cells.append(time_command([*COMMAND, "export", location, export_names.get(kind, "free-energy")], cache)[0])
        cells.append(time_command([*COMMAND, "report", location, "--output", Path(directory, "report.html")], cache)[0])
    return " | ".join([f"{np.median(rates):.2g}", *(f"{cell:.1f}" for cell in cells), f"{peaks[0]:.0f}"])


def benchmark_rejections():
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)

    with tempfile.TemporaryDirectory() as directory:
        atom_template = "ATOM  {0:5d}  CA  ALA A{0:4d}       0.000   0.000   0.000  1.00  0.00           C\n"
        Path(directory, "huge.pdb").write_text("".join(atom_template.format(n % 10_000) for n in range(100_000)))
        for name, example, override in (
            ("a long expression", "mueller", "model.energy=" + "x+" * 60_000 + "y"),
            ("a nested expression", "mueller", "model.energy=" + "sin(" * 5000 + "x" + ")" * 5000),
            ("bins", "mueller", "cv.x.bins=1e12"),
            ("coordinates", "lj13", "model.coordinates.x.shape=[1000000,1000]"),
            ("sites", "ising32", "model.shape=[100000,100000]"),
            ("atoms", "ala2", f"model.structure={directory}/huge.pdb"),
            ("walkers", "mueller", "run.walkers=1e9"),
        ):
            arguments = [*COMMAND, "check", ROOT / "configs" / f"{example}.toml", "--set", override]
            report_metric(
                f"rejecting {name} under a 2 GB limit, s",
                time_command(arguments, directory, 2, preexec_fn=limit_memory)[0],
                maximum=1,
            )


def benchmark_peers():
    report_metric("mueller in scalar C, steps/s", measure_c_step_rate())
    if shutil.which("lmp"):
        report_metric("mueller in Colvars, steps/s", measure_colvars()[0])
    if shutil.which("gmx"):
        with tempfile.TemporaryDirectory() as directory:
            report_metric("ala2 in GROMACS AWH, steps/s", measure_awh_errors(directory)[0])


def main(selected_names):
    print("| Case | Steps a second | " + " | ".join([*MODES, "resume", "export", "report", "MB"]) + " |")
    with tempfile.TemporaryDirectory() as directory:
        for name, (example, base_overrides, variants) in create_cases(directory).items():
            if name in selected_names or not selected_names:
                print(f"| {name} | {measure_row(example, base_overrides)} |", flush=True)
                for label, variant_overrides in variants.items():
                    print(f"| {label} | {measure_row(example, [*base_overrides, *variant_overrides])} |", flush=True)
    for name, benchmark in {"refusals": benchmark_rejections, "peers": benchmark_peers}.items():
        if name in selected_names or not selected_names:
            benchmark()


if __name__ == "__main__":
    main(sys.argv[1:])
