"""The fraction of bins within two standard errors of the reference, over many seeds. Arguments select cases."""

import sys

import numpy as np
from measure import report_metric, score_seeds

RUNS = [
    # The reference ends at E = 40, and the errors must fix the additive constant over the same bins.
    ("duffing", None, ["cv.E.max=40", "cv.E.bins=136", "stop.error=0.01"]),
    ("ising32", "ising16", ["model.shape=[16,16]", "stop.error=0.01"]),
    ("ising32", None, []),
    *(
        (case, None, [f"stop={{steps={step_count:g}}}"])
        for case, min_steps in (("mueller", 4e7), ("torus", 1e7), ("shell", 1e7))
        for step_count in (min_steps, 10 * min_steps)
    ),
]

if __name__ == "__main__":
    for case, reference_name, overrides in RUNS:
        if (reference_name or case) in sys.argv[1:] or not sys.argv[1:]:
            # The errors of an entropy's bins are correlated, so its coverage needs more seeds.
            score = score_seeds(
                case,
                60 if case in ("duffing", "ising32") else 20,
                *overrides,
                reference_name=reference_name,
                aggregate=np.mean,
            )
            report_metric(
                f"{reference_name or case} {' '.join(overrides)}", score.two_sigma_coverage, minimum=0.90, maximum=0.99
            )
