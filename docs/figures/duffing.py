"""Figures 1 to 4 of Munakata and Oyama (1996), beside the exact curves."""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import raysample

ROOT = Path(__file__).parents[2]
EXACT = {"color": "black", "linewidth": 0.8, "zorder": 3}


def exact(name):
    return pd.read_csv(ROOT / "tests" / "data" / f"{name}.csv")


def convergence(axes, folder):
    """A(E) after more and more adaptations by eq. (5). A deterministic run adapts once a round."""
    settings = ["method.rule=histogram", "run.deterministic=true", "stop={steps=1}"]
    run, answer = (
        raysample.run(ROOT / "configs/duffing.toml", folder, local=True, actors=1, overrides=settings),
        exact("duffing"),
    )
    while (status := run.status())["bias_version"] <= 80:
        if status["bias_version"] in (2, 4, 6, 10, 80):
            weights = run.bias().bias.sel(E=answer.E.values)
            axes.plot(weights.E, weights - weights[-1], label=f"{status['bias_version']} adaptations")
        raysample.resume(folder, local=True, overrides=[f"stop.steps={status['steps'] + 1}"])
    axes.plot(answer.E, answer.entropy - answer.entropy.iloc[-1], label="exact S(E)", **EXACT)
    axes.set(title="Fig. 1: A(E) converges to S(E)", xlabel="E", ylabel="A(E)")


def diffusion(axes, run):
    answer = exact("duffing")
    found = run.entropy().sel(E=answer.E.values[::2])
    axes.errorbar(found.E, found.diffusion, found.diffusion_error, fmt=".", label="raysample")
    axes.plot(answer.E, answer.diffusion, label="exact", **EXACT)
    axes.set(title="Fig. 2: diffusion in energy", xlabel="E", ylabel="D(E)")


def order_parameter(axes, run):
    for temperature in (5.0, 2.5, 1.7):
        found, answer = run.free_energy("X", temperature), exact(f"duffing_joint_X_at_{temperature}")
        ours, theirs = (np.exp(-values / temperature) for values in (found.free_energy, answer.free_energy))
        width = answer.X[1] - answer.X[0]
        axes.plot(found.X, ours / ours.sum() / width, ".", label=f"T = {temperature}")
        axes.plot(answer.X, theirs / theirs.sum() / width, label="exact" if temperature == 1.7 else None, **EXACT)
    axes.set(title="Fig. 3: the order parameter", xlabel="X", ylabel="p(X)")


def cooling(axes, run):
    answer = exact("duffing_thermo").query("1 <= temperature <= 5")
    found = run.thermo(answer.temperature.values)
    axes.errorbar(
        found.temperature,
        *(found.temperature * found[name] for name in ("cooling_rate", "cooling_rate_error")),
        fmt=".",
        label="raysample",
    )
    axes.plot(answer.temperature, answer.diffusion / answer.heat_capacity, label="exact", **EXACT)
    axes.set(title="Fig. 4: the cooling rate", xlabel="T", ylabel="⟨D⟩ / C")


def main():
    figure, panels = plt.subplots(2, 2, figsize=(10, 7.5), layout="constrained")
    with tempfile.TemporaryDirectory() as folder:
        plain, joint = (
            raysample.run(ROOT / f"configs/{name}.toml", Path(folder, name), local=True)
            for name in ("duffing", "duffing_joint")
        )
        convergence(panels[0, 0], Path(folder, "adapting"))
        diffusion(panels[0, 1], plain)
        order_parameter(panels[1, 0], joint)
        cooling(panels[1, 1], plain)
    for axes in panels.flat:
        axes.legend(frameon=False)
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    main()
