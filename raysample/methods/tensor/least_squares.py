"""Alternating least squares: terms whose gradient matches sampled forces."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from raysample.arrays import Array
from raysample.methods.tensor.splines import Modes, create_design_matrix
from raysample.methods.tensor.terms import Term

_TERMS_PER_BLOCK = 16
_PRIOR_AMPLITUDE = 30.0  # kT, for a factor's lowest-frequency mode; higher modes are expected to be smaller
_SINGLE_CV_REGULARIZATION = 0.2  # a larger value would slow the flattening of a CV's barriers


class Batch:
    """Sampled forces and their positions. Each CV's forces are divided by its `noise`, which equalizes the residuals.

    Couplings are fitted as if `regularization` additional, uniformly distributed samples had measured zero curvature.
    Otherwise a spurious minimum of the fit repels the walkers, so that no sample ever corrects it.
    """

    def __init__(
        self, positions: Array, forces: Array, noise: Array, modes: Sequence[Modes], regularization: float
    ) -> None:
        self.sample_count, self.modes, self.noise, self.regularization = len(positions), modes, noise, regularization
        interval_count = self.interval_count = len(modes[0].value_products)
        columns = np.ascontiguousarray(positions.T, np.float32)
        self.values = [create_design_matrix(column, interval_count) for column in columns]
        self.slopes = [create_design_matrix(column, interval_count, 1) for column in columns]
        for slopes, scale in zip(self.slopes, noise, strict=True):
            slopes.data /= np.float32(scale)
        is_inside = (columns >= 0) & (columns <= interval_count)
        self.forces = np.ascontiguousarray(np.where(is_inside, forces.T / noise[:, None], 0), np.float32)
        self._interval_indices = np.clip(columns, 0, interval_count - 1).astype(np.uint8)

    def evaluate_splines(self, cv: int, coefficients: Array) -> tuple[Array, Array]:
        """Return the values and scaled slopes, each (spline, sample), of the splines in the rows of `coefficients`."""
        matrix = coefficients.T.astype(np.float32)
        return np.ascontiguousarray((self.values[cv] @ matrix).T), np.ascontiguousarray((self.slopes[cv] @ matrix).T)

    def sum_interval_products(self, cv: int, rows: Array) -> Array:
        """Return (interval, row, row): the product of each pair of `rows`, summed over each interval of `cv`."""
        order = np.argsort(self._interval_indices[cv], kind="stable")
        sorted_rows, ends = (
            rows.take(order, 1),
            np.searchsorted(self._interval_indices[cv][order], range(self.interval_count + 1)),
        )
        return np.array([sorted_rows[:, start:stop] @ sorted_rows[:, start:stop].T for start, stop in pairwise(ends)])


def multiply_arrays(arrays: Sequence[Array]) -> Array:
    return math.prod(arrays[1:], start=arrays[0])


class Fit:
    """Terms, the values of their factors at each sample of a batch, and the residual forces."""

    def __init__(self, batch: Batch, terms: Sequence[Term]) -> None:
        self.batch, self.residual = batch, batch.forces.copy()
        self.terms: list[Term] = []
        self._values: list[dict[int, Array]] = []
        self._slopes: list[dict[int, Array]] = []
        self.add_terms(terms)

    def add_terms(self, terms: Sequence[Term]) -> None:
        new_indices = range(len(self.terms), len(self.terms) + len(terms))
        self.terms += [Term(term.cvs, term.factors.copy()) for term in terms]
        self._values += [{} for _ in new_indices]
        self._slopes += [{} for _ in new_indices]
        for cv, indices in self._iterate_term_blocks(new_indices):
            values, slopes = self.batch.evaluate_splines(
                cv, np.array([self.terms[index].get_factor(cv) for index in indices])
            )
            for index, value, slope in zip(indices, values, slopes, strict=True):
                self._values[index][cv], self._slopes[index][cv] = value, slope
        for index in new_indices:
            for cv, force in self._compute_term_gradient(index):
                self.residual[cv] -= force

    def _iterate_term_blocks(self, indices: range) -> Iterator[tuple[int, list[int]]]:
        """Yield each CV with the `indices` of the terms that have a factor of it, in blocks of `_TERMS_PER_BLOCK`."""
        for cv in range(len(self.residual)):
            matches = sorted(
                (index for index in indices if cv in self.terms[index].cvs), key=lambda i: self.terms[i].cvs
            )
            for start in range(0, len(matches), _TERMS_PER_BLOCK):
                yield cv, matches[start : start + _TERMS_PER_BLOCK]

    def _compute_term_gradient(self, index: int, excluded_cv: int | None = None) -> Iterator[tuple[int, Array]]:
        values, cvs = self._values[index], [cv for cv in self.terms[index].cvs if cv != excluded_cv]
        for slope_cv in cvs:
            yield (
                slope_cv,
                multiply_arrays([self._slopes[index][slope_cv], *(values[cv] for cv in cvs if cv != slope_cv)]),
            )

    def compute_significance(self, index: int) -> float:
        """Return the increase of the squared residual without the term at `index`, in standard errors."""
        forces = list(self._compute_term_gradient(index))
        squared_norm = sum(float(force @ force) for _, force in forces)
        return (squared_norm + 2 * sum(float(force @ self.residual[cv]) for cv, force in forces)) / (
            2 * math.sqrt(squared_norm) + 1e-30
        )

    def run_sweep(self) -> None:
        for cv, indices in self._iterate_term_blocks(range(len(self.terms))):
            self._solve_factors(cv, indices)

    def _solve_factors(self, cv: int, indices: list[int]) -> None:
        """Refit the `cv` factors of the terms at `indices`, which is a linear problem.

        The normal matrix assumes that samples are uniform within each interval, which makes it cheap to compute. The
        gradient and the step size are exact, so the fixed point is exact too.
        """
        batch, modes = self.batch, self.batch.modes[cv]
        cofactors = np.ones((len(indices), batch.sample_count), np.float32)
        cross_slopes: dict[int, dict[int, Array]] = {}  # for each other CV, the nonzero slopes of `cofactors` by row
        for row, index in enumerate(indices):
            if other_factors := [values for other_cv, values in self._values[index].items() if other_cv != cv]:
                cofactors[row] = multiply_arrays(other_factors)
            for other_cv, slope in self._compute_term_gradient(index, excluded_cv=cv):
                cross_slopes.setdefault(other_cv, {})[row] = slope
        cofactor_slopes = {
            other_cv: (list(rows), np.array(list(rows.values()))) for other_cv, rows in cross_slopes.items()
        }

        weighted_residual, value_weights = (
            np.zeros_like(cofactors),
            np.zeros((batch.interval_count, len(indices), len(indices))),
        )
        for other_cv, (rows, slopes) in cofactor_slopes.items():
            weighted_residual[rows] += slopes * self.residual[other_cv]
            value_weights[:, np.array(rows)[:, None], rows] += batch.sum_interval_products(cv, slopes)
        descent = (
            weighted_residual @ batch.values[cv] + (cofactors * self.residual[cv]) @ batch.slopes[cv]
        ) @ modes.coefficients.T
        slope_weights = batch.sum_interval_products(cv, cofactors) / batch.noise[cv] ** 2
        normal = np.tensordot(value_weights, modes.value_products, (0, 0))
        normal += np.tensordot(slope_weights, modes.slope_products, (0, 0))
        normal = normal.transpose(0, 2, 1, 3).reshape(descent.size, descent.size)

        terms = [self.terms[index] for index in indices]
        scales = np.array([np.delete(term.norms, term.cvs.index(cv)).prod() ** 2 + 1e-12 for term in terms])[:, None]
        squared_frequencies = modes.stiffness * (batch.interval_count / (2 * np.pi)) ** 2
        pseudocounts = [batch.regularization if len(term.cvs) > 1 else _SINGLE_CV_REGULARIZATION for term in terms]
        regularization = np.outer(pseudocounts, modes.stiffness) / batch.noise[cv] ** 2
        prior = scales * (1 + squared_frequencies) * (squared_frequencies / _PRIOR_AMPLITUDE**2 + regularization)
        descent -= prior * modes.compute_amplitudes(np.array([term.get_factor(cv) for term in terms]))
        normal[np.diag_indices_from(normal)] += prior.ravel() + 1e-5 * normal.diagonal()
        step = cho_solve(cho_factor(normal, check_finite=False), descent.ravel()).reshape(descent.shape)

        change = step @ modes.coefficients
        values, slopes = batch.evaluate_splines(cv, change)
        effects = {
            other_cv: np.einsum("rn,rn->n", values[rows], slope_rows)
            for other_cv, (rows, slope_rows) in cofactor_slopes.items()
        }
        effects[cv] = np.einsum("rn,rn->n", slopes, cofactors)
        curvature = sum(float(effect @ effect) for effect in effects.values()) + (prior * step**2).sum()
        step_size = float((descent * step).sum() / max(curvature, 1e-300))
        for other_cv, effect in effects.items():
            self.residual[other_cv] -= step_size * effect
        for row, (index, term) in enumerate(zip(indices, terms, strict=True)):
            term.get_factor(cv)[:] += step_size * change[row]
            self._values[index][cv] += step_size * values[row]
            self._slopes[index][cv] += step_size * slopes[row]
