"""Converts an OpenMM System to `Parameters`. An unsupported force raises an InputError that names it."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import openmm
from openmm.app.internal import customgbforces

from raysample.arrays import Array
from raysample.errors import InputError
from raysample.models.molecule.parameters import COULOMB, Entry, Parameters, Solvent

_RADIUS_OFFSET = 0.009  # nm, subtracted from each radius of an OBC model
_OBC2 = 1.0, -0.8, 4.85
_CUSTOM_OBC = {customgbforces.GBSAOBC1Force: (0.8, 0.0, 2.909125), customgbforces.GBSAOBC2Force: _OBC2}
_CUSTOM_COULOMB, _CUSTOM_SURFACE = 138.935485, 28.3919551  # the literals in OpenMM's custom OBC forces
_MAX_PERIODICITY = 12
# The custom forces with which OpenMM builds CHARMM.
_TABULATED_LJ = {  # the power of the first table that multiplies 1/r¹²
    "acoef(type1,type2)/r^12-bcoef(type1,type2)/r^6": 1,
    "(a/r6)^2-b/r6;r6=r^6;a=acoef(type1,type2);b=bcoef(type1,type2)": 2,
}
_LJ_14 = re.compile(r"([\d.]+)\*epsilon\*\(\(sigma/r\)\^12-\(sigma/r\)\^6\)")
_IMPROPER = "k*(theta-theta0)^2"
_PERIODIC_IMPROPER = re.compile(r"k\*min\(dtheta,2\*pi-dtheta\)\^2;dtheta=abs\(theta-theta0\);pi=3\.14159\d*")


class _UnsupportedError(Exception):
    """Its message, if any, completes the sentence "the System has a Force ..."."""


def read_system(system: Any) -> Parameters:
    atom_count = system.getNumParticles()
    for atom in filter(system.isVirtualSite, range(atom_count)):
        site = type(system.getVirtualSite(atom)).__name__
        raise InputError(f"particle {atom} is a virtual site ({site}), which raysample does not support")
    parameters = Parameters(np.array([_strip_units(system.getParticleMass(atom)) for atom in range(atom_count)]))
    for atom in np.flatnonzero(~(parameters.masses > 0)):
        raise InputError(f"particle {atom} has no mass; raysample does not support fixed atoms; use model.restraints")
    parameters.constraints = _read_entries(system.getConstraintParameters, system.getNumConstraints())
    for force in system.getForces():
        name = type(force).__name__
        try:
            if name not in _READERS:
                raise _UnsupportedError
            _check_nonperiodic(force)
            _READERS[name](force, parameters)
        except _UnsupportedError as reason:
            custom_name = f" ({force.getName()!r})" * (force.getName() != name)
            raise InputError(
                f"the System has a {name}{custom_name}{str(reason) or ', which raysample does not support'}"
            ) from None
    parameters.pairs[np.tril_indices(atom_count)] = 0
    return parameters


def _check_nonperiodic(force: Any) -> None:
    if hasattr(force, "getNonbondedMethod") and force.getNonbondedMethod() != force.NoCutoff:
        methods = "CutoffNonPeriodic", "CutoffPeriodic", "Ewald", "PME", "LJPME"
        method = next(name for name in methods if getattr(force, name, None) == force.getNonbondedMethod())
        raise _UnsupportedError(f" with the nonbonded method {method}; create it with nonbondedMethod=NoCutoff")
    if force.usesPeriodicBoundaryConditions():
        raise _UnsupportedError(" with periodic boundary conditions, which raysample does not support")


def _strip_units(value: Any) -> Any:
    return value.value_in_unit_system(openmm.unit.md_unit_system) if openmm.unit.is_quantity(value) else value


def _read_entries(get_entry: Callable[[int], Any], count: int) -> list[Entry]:
    return [tuple(map(_strip_units, get_entry(index))) for index in range(count)]


def _get_energy_expression(force: Any) -> str:
    return "".join(force.getEnergyFunction().split()).strip(";")


def _create_energy_error(force: Any) -> _UnsupportedError:
    return _UnsupportedError(f" with the energy {force.getEnergyFunction()[:80]!r}, which raysample does not support")


def _read_custom_entries(force: Any, item: str, names: list[str]) -> list[Entry]:
    """Read each `item` of a custom force: its atoms, then its parameters in the order of `names`."""
    count = getattr(force, f"getNumPer{item}Parameters")()
    force_names = [getattr(force, f"getPer{item}ParameterName")(index) for index in range(count)]
    if sorted(force_names) != sorted(names):
        raise _create_energy_error(force)
    items = map(getattr(force, f"get{item}Parameters"), range(getattr(force, f"getNum{item}s")()))
    return [(*atoms, *(values[force_names.index(name)] for name in names)) for *atoms, values in items]


def _compute_pair_row(charges: Any, sigma: Any, epsilon: Any) -> Array:
    return np.stack([COULOMB * charges, 4 * epsilon * sigma**6, 4 * epsilon * sigma**12], -1)


def _read_bonds(force: Any, parameters: Parameters) -> None:
    parameters.bonds += _read_entries(force.getBondParameters, force.getNumBonds())


def _read_angles(force: Any, parameters: Parameters) -> None:
    parameters.angles += _read_entries(force.getAngleParameters, force.getNumAngles())


def _read_torsions(force: Any, parameters: Parameters) -> None:
    parameters.torsions += _read_entries(force.getTorsionParameters, force.getNumTorsions())
    if not all(0 <= entry[4] <= _MAX_PERIODICITY for entry in parameters.torsions):
        raise _UnsupportedError(
            f" with a periodicity outside 0 to {_MAX_PERIODICITY}, which raysample does not support"
        )


def _read_impropers(force: Any, parameters: Parameters) -> None:
    is_periodic = bool(_PERIODIC_IMPROPER.fullmatch(_get_energy_expression(force)))
    if not is_periodic and _get_energy_expression(force) != _IMPROPER:
        raise _create_energy_error(force)
    parameters.impropers += [(*entry, is_periodic) for entry in _read_custom_entries(force, "Torsion", ["theta0", "k"])]


def _read_maps(force: Any, parameters: Parameters) -> None:
    for map_index, *atoms in _read_entries(force.getTorsionParameters, force.getNumTorsions()):
        parameters.map_torsions.append((*atoms, len(parameters.maps) + map_index))
    for size, energies in map(force.getMapParameters, range(force.getNumMaps())):
        parameters.maps.append(np.reshape(_strip_units(energies), (size, size)).T)


def _read_nonbonded(force: Any, parameters: Parameters) -> None:
    if force.getNumParticleParameterOffsets() or force.getNumExceptionParameterOffsets():
        raise _UnsupportedError(" with parameter offsets, which raysample does not support")
    if not force.getIncludeDirectSpace():
        raise _UnsupportedError(" without direct space, which raysample does not support")
    charge, sigma, epsilon = np.array(_read_entries(force.getParticleParameters, force.getNumParticles())).T
    pairs = _compute_pair_row(
        np.outer(charge, charge), np.add.outer(sigma, sigma) / 2, np.sqrt(np.outer(epsilon, epsilon))
    )
    for i, j, *values in _read_entries(force.getExceptionParameters, force.getNumExceptions()):
        pairs[int(i), int(j)] = pairs[int(j), int(i)] = _compute_pair_row(*values)
    parameters.pairs += pairs


def _read_tabulated_pairs(force: Any, parameters: Parameters) -> None:
    if _get_energy_expression(force) not in _TABULATED_LJ or force.getNumInteractionGroups():
        raise _create_energy_error(force)
    names = list(map(force.getPerParticleParameterName, range(force.getNumPerParticleParameters())))
    if "type" not in names:
        raise _UnsupportedError(" without the per-particle parameter 'type', which raysample does not support")
    particles = np.array(_read_entries(force.getParticleParameters, force.getNumParticles()))
    types = np.rint(particles[:, names.index("type")]).astype(int)
    tables = {}
    for index in range(force.getNumTabulatedFunctions()):
        columns, rows, values = force.getTabulatedFunction(index).getFunctionParameters()
        tables[force.getTabulatedFunctionName(index)] = np.reshape(values, (rows, columns)).T[np.ix_(types, types)]
    pairs = np.stack([tables["bcoef"], tables["acoef"] ** _TABULATED_LJ[_get_energy_expression(force)]], -1)
    for i, j in map(force.getExclusionParticles, range(force.getNumExclusions())):
        pairs[i, j] = pairs[j, i] = 0
    parameters.pairs[..., 1:] += pairs


def _read_scaled_pairs(force: Any, parameters: Parameters) -> None:
    if not (match := _LJ_14.fullmatch(_get_energy_expression(force))):
        raise _create_energy_error(force)
    for i, j, sigma, epsilon in _read_custom_entries(force, "Bond", ["sigma", "epsilon"]):
        parameters.pairs[int(min(i, j)), int(max(i, j))] += _compute_pair_row(0.0, sigma, epsilon * float(match[1]) / 4)


def _read_obc(force: Any, parameters: Parameters) -> None:
    charges, radii, scales = np.array(_read_entries(force.getParticleParameters, force.getNumParticles())).T
    coulombs = COULOMB / force.getSoluteDielectric(), COULOMB / force.getSolventDielectric()
    surface = 4 * math.pi * _strip_units(force.getSurfaceAreaEnergy())
    offset_radii = radii - _RADIUS_OFFSET
    solvent = Solvent(
        charges, radii, offset_radii, offset_radii * scales, _OBC2, *coulombs, 0.0, surface, has_engulfed_term=True
    )
    parameters.solvents.append(solvent)


def _list_formulae(force: Any) -> list[Any]:
    return [
        *map(force.getPerParticleParameterName, range(force.getNumPerParticleParameters())),
        *map(force.getComputedValueParameters, range(force.getNumComputedValues())),
        *map(force.getEnergyTermParameters, range(force.getNumEnergyTerms())),
    ]


def _read_custom_obc(force: Any, parameters: Parameters) -> None:
    """Accept `force` as OBC if OpenMM generates identical formulae for an OBC model with the same constants."""
    match = re.search(r"solventDielectric=([^;]+); soluteDielectric=([^;]+); kappa=([^;]+)", str(_list_formulae(force)))
    for model, polynomial in _CUSTOM_OBC.items():
        for surface in ("ACE", None) if match else ():
            solvent, solute, kappa = map(float, match.groups() if match else ())
            if _list_formulae(model(solvent, solute, surface, kappa=kappa)) == _list_formulae(force):
                charges, offset_radii, scaled_radii = np.array(
                    _read_entries(force.getParticleParameters, force.getNumParticles())
                ).T
                constants = _CUSTOM_COULOMB / solute, _CUSTOM_COULOMB / solvent, kappa, _CUSTOM_SURFACE * bool(surface)
                parameters.solvents.append(
                    Solvent(charges, offset_radii + _RADIUS_OFFSET, offset_radii, scaled_radii, polynomial, *constants)
                )
                return
    raise _UnsupportedError(" that is not an OBC model; use 'implicit/obc2.xml' or 'implicit/obc1.xml'")


_READERS: dict[str, Callable[[Any, Parameters], None]] = {
    "CMAPTorsionForce": _read_maps,
    "CMMotionRemover": lambda force, parameters: None,
    "CustomBondForce": _read_scaled_pairs,
    "CustomGBForce": _read_custom_obc,
    "CustomNonbondedForce": _read_tabulated_pairs,
    "CustomTorsionForce": _read_impropers,
    "GBSAOBCForce": _read_obc,
    "HarmonicAngleForce": _read_angles,
    "HarmonicBondForce": _read_bonds,
    "NonbondedForce": _read_nonbonded,
    "PeriodicTorsionForce": _read_torsions,
}
