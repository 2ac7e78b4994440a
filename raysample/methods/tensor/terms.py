"""A surface as a sum of terms, each a product of splines of a few CVs.

Every factor has mean zero over its range, so that a higher-order term cannot represent a lower-order term.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raysample.arrays import Array, Arrays
from raysample.methods.tensor.splines import ORDER, compute_inner_products, create_design_matrix


class Term(NamedTuple):
    cvs: tuple[int, ...]  # in ascending order
    factors: Array  # (len(cvs), coefficient)

    @property
    def norms(self) -> Array:
        return np.asarray(np.sqrt(np.diag(compute_inner_products(self.factors, self.factors))))

    @property
    def rms(self) -> float:
        """The RMS of the term over the complete range, in kT."""
        return float(self.norms.prod())

    def get_factor(self, cv: int) -> Array:
        return np.asarray(self.factors[self.cvs.index(cv)])


def create_zero_terms(cv_count: int, interval_count: int) -> list[Term]:
    return [Term((cv,), np.zeros((1, interval_count + ORDER - 1))) for cv in range(cv_count)]


def compute_rank(terms: Iterable[Term]) -> int:
    """Count the terms that couple CVs. The single-CV terms always exist, and are not counted."""
    return sum(len(term.cvs) > 1 for term in terms)


def group_by_cvs(terms: Iterable[Term]) -> dict[tuple[int, ...], list[Term]]:
    groups: dict[tuple[int, ...], list[Term]] = {}
    for term in terms:
        groups.setdefault(term.cvs, []).append(term)
    return groups


def pack_terms(terms: Sequence[Term]) -> Arrays:
    return {
        "term_orders": np.array([len(term.cvs) for term in terms], np.int32),
        "factor_cvs": np.array([cv for term in terms for cv in term.cvs], np.int32),
        "factors": np.concatenate([term.factors for term in terms]).astype(np.float32),
    }


def unpack_terms(arrays: Arrays) -> list[Term]:
    ends = np.cumsum(arrays["term_orders"])[:-1]
    pairs = zip(np.split(arrays["factor_cvs"], ends), np.split(arrays["factors"].astype(float), ends), strict=True)
    return [Term(tuple(cvs.tolist()), factors) for cvs, factors in pairs]


def _evaluate_factors(terms: Sequence[Term], positions: Array, derivative: int = 0) -> Iterator[list[Array]]:
    interval_count = terms[0].factors.shape[1] - ORDER + 1
    design_matrices = [
        create_design_matrix(column, interval_count, derivative) for column in np.ascontiguousarray(positions.T)
    ]
    for term in terms:
        yield [
            design_matrices[cv] @ factor
            for cv, factor in zip(term.cvs, term.factors.astype(positions.dtype), strict=True)
        ]


def evaluate_terms(terms: Sequence[Term], positions: Array) -> Array:
    """Return the surface value at each row of `positions`."""
    return sum((np.prod(values, 0) for values in _evaluate_factors(terms, positions)), np.zeros(len(positions)))


def compute_derivatives(terms: Sequence[Term], positions: Array, order: int = 1) -> Array:
    """Return (position, CV): the surface's derivative of `order` 1 or 2 along each CV."""
    result = np.zeros(positions.shape[::-1])
    evaluations = zip(
        terms, _evaluate_factors(terms, positions), _evaluate_factors(terms, positions, order), strict=True
    )
    for term, values, derivatives in evaluations:
        for index, cv in enumerate(term.cvs):
            result[cv] += math.prod(values[:index] + values[index + 1 :], start=derivatives[index])
    return result.T
