"""Chains of coupled angles, each coupled to a hidden coordinate, with their exact free energies."""

import numpy as np

BIN_COUNT, _NODE_COUNT = 48, 4
_FUNCTIONS = {"cos": np.cos, "sin": np.sin, "exp": np.exp}


class Rotors:
    """`terms` maps a tuple of 1-based angle indices to the expression of their energy term."""

    def __init__(self, angle_count, terms, kT=1.0):
        self.angle_count, self.terms, self.kT = angle_count, terms, kT
        self.names = [f"t{i}" for i in range(1, angle_count + 1)]

    @classmethod
    def create_chain(cls, angle_count, kT=1.0):
        terms = {(i,): f"4*cos(3*t{i}) + 1.5*cos(t{i} - {i})" for i in range(1, angle_count + 1)}
        terms |= {(i, i + 1): f"3*cos(t{i} - 2*t{i + 1}) + 1.5*sin(t{i} + t{i + 1})" for i in range(1, angle_count)}
        terms |= {(i, i + 1, i + 2): f"2*sin(t{i})*sin(t{i + 1})*cos(t{i + 2})" for i in range(1, angle_count - 1, 3)}
        return cls(angle_count, terms, kT)

    @classmethod
    def create_high_rank_chain(cls, angle_count):
        """Each coupling has a narrow, curved minimum, so its tensor decomposition has a high rank."""
        terms = {(i,): f"3*cos(2*t{i} + {i})" for i in range(1, angle_count + 1)}
        terms |= {(i, i + 1): f"-5*exp(4*cos(t{i} - t{i + 1} + sin(t{i}) + {i}) - 4)" for i in range(1, angle_count)}
        terms |= {(i, i + 2): f"2*cos(t{i} + 2*cos(t{i + 2}))" for i in range(1, angle_count - 1, 2)}
        return cls(angle_count, terms)

    def create_config(self, order=None, **method):
        springs = [f"4*(y{i} - sin(t{i}))**2" for i in range(1, self.angle_count + 1)]
        coordinates = {name: {"min": 0, "max": "2*pi", "periodic": True} for name in self.names}
        coordinates |= {f"y{i}": {"start": 0} for i in range(1, self.angle_count + 1)}
        energy = " + ".join([*self.terms.values(), *springs])
        return {
            "seed": 1,
            "model": {"kind": "expression", "energy": energy, "coordinates": coordinates},
            "dynamics": {"kind": "langevin", "temperature": self.kT},
            "cv": {name: {"expression": name, "bins": BIN_COUNT} for name in order or self.names},
            "method": {"kind": "tensor-abf", **method},
            "stop": {"error": 0.05 * self.kT, "window": 6},
        }

    def _evaluate_term(self, angles, values):
        return eval(self.terms[angles], _FUNCTIONS | {f"t{i}": v for i, v in zip(angles, values, strict=True)})

    def evaluate_surface(self, points):
        return sum(self._evaluate_term(angles, [points[:, i - 1] for i in angles]) for angles in self.terms)

    def compute_free_energy(self, *retained):
        """Return the bin free energies of the `retained` angles. Gauss quadrature eliminates the others in turn."""
        nodes, weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
        nodes = (np.arange(BIN_COUNT)[:, None] + (nodes + 1) / 2).ravel() * 2 * np.pi / BIN_COUNT
        factors = [(np.tile(weights, BIN_COUNT) / BIN_COUNT, (i,)) for i in range(1, self.angle_count + 1)]
        factors += [(np.exp(-self._evaluate_term(a, np.ix_(*[nodes] * len(a))) / self.kT), a) for a in self.terms]
        middle = np.mean(retained)
        for angle in sorted(set(range(1, self.angle_count + 1)) - set(retained), key=lambda i: -abs(i - middle)):
            adjacent = [factor for factor in factors if angle in factor[1]]
            remaining = tuple(sorted({i for _, angles in adjacent for i in angles} - {angle}))
            factors = [factor for factor in factors if angle not in factor[1]] + [
                (_contract_factors(adjacent, remaining), remaining)
            ]
        probabilities = (
            _contract_factors(factors, retained)
            .reshape([BIN_COUNT, _NODE_COUNT] * len(retained))
            .sum(tuple(range(1, 2 * len(retained), 2)))
        )
        return -self.kT * np.log(probabilities / probabilities.max())


def _contract_factors(factors, retained):
    return np.einsum(*(operand for factor in factors for operand in factor), retained, optimize="greedy")
