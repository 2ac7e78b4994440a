"""The molecule model and its settings."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, cast

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from raysample.arrays import Array
from raysample.errors import InputError
from raysample.formats.pdb import read_structures
from raysample.lanes import (
    Operand,
    PerWalker,
    Program,
    Value,
    call_external,
    gradient,
    limit_registers,
    list_ancestors,
    sum_terms,
)
from raysample.models import terms
from raysample.models.base import ContinuousModel, ModelSettings
from raysample.models.minimization import minimize_lbfgs
from raysample.models.molecule.amides import create_amide_barriers
from raysample.models.molecule.checks import check_structure
from raysample.models.molecule.conformation import (
    NATURAL_RANGES,
    Conformation,
    ExpressionScope,
    RecordedConformation,
    SymbolicConformation,
)
from raysample.models.molecule.force_fields import (
    reject_undeclared_code,
    resolve_force_fields,
    resolve_stored_force_fields,
)
from raysample.models.molecule.forces import create_vacuum_terms
from raysample.models.molecule.restraints import RestraintSettings
from raysample.models.molecule.rotors import TorqueMeanForce
from raysample.models.molecule.solvent import BornSolvent
from raysample.models.molecule.unconstrained_energy import create_unconstrained_energy
from raysample.models.molecule.variable_checks import check_atom_indices, check_range_in_degrees, check_value_in_degrees
from raysample.space.coordinates import Coordinate
from raysample.space.expressions import Expression, Quantities
from raysample.space.units import MOLECULAR_UNITS, Units
from raysample.space.variables import CvKinetics, Variable, VariableSettings

if TYPE_CHECKING:
    from raysample.lanes.cpu.kernel import CpuKernel

_MAX_VARIABLES = 64
_MAX_EVALUATIONS, _MAX_ATOM_EVALUATIONS = 2000, 300_000  # per minimisation, which blocks a checkpoint
_SUM_OF_TERMS = "sum of terms"  # key of the quantity `Conformation.sum_terms`; not a valid name in expressions
_ROOM_KT = 2.5
_MAX_DESCRIBED_CVS = 4
_MIN_REVERSAL_TIME = 0.012  # ps in which a force may reverse a CV's velocity: several time steps
Paths = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class MoleculeSettings(ModelSettings):
    units: ClassVar[Units] = MOLECULAR_UNITS
    structure: Annotated[Paths, Field(min_length=1)]
    forcefield: Paths = []
    allow_scripts: Paths = Field(
        default=[], exclude=True
    )  # excluded from the immutable settings, so `resume` may set it
    system: str | None = None
    restraints: dict[str, RestraintSettings] = Field(default={}, max_length=_MAX_VARIABLES)

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if bool(self.forcefield) == (self.system is not None):
            raise ValueError("give either forcefield, such as ['amber14-all.xml'], or system, but not both")
        return self

    def list_input_files(self) -> list[str]:
        return [*self.structure, *([] if self.system is None else [self.system])]

    def read_files(self, directory: Path, read_file: Callable[[Path], str]) -> dict[str, str]:
        def read_user_file(name: str) -> str | None:
            return read_file(directory / name) if (directory / name).is_file() else None

        force_fields = resolve_force_fields(self.forcefield, read_user_file)
        user_files = {name: text for name, text in force_fields if text is not None}
        return super().read_files(directory, read_file) | user_files

    def get_walkers_per_thread(self, files: Mapping[str, str]) -> int:
        """Use fewer walkers for more atoms: steps cost more, and each walker must sample the slowest motion."""
        atom_count = len(read_structures(files[self.structure[0]], self.structure[0])[0].atom_lines)
        return super().get_walkers_per_thread(files) // (1 if atom_count < 32 else 2 if atom_count < 100 else 4)

    def build_model(self, files: Mapping[str, str]) -> Molecule:
        return Molecule(self, files)


class Molecule(ContinuousModel):
    """Kernels use `record_energy` and `create_conformation` instead of `compute_quantities`."""

    def __init__(self, settings: MoleculeSettings, files: Mapping[str, str]) -> None:
        from raysample.models.molecule.reader import read_molecule  # OpenMM is optional

        structures = {path: read_structures(files[path], path) for path in settings.structure}
        first_path, (template, _) = next(iter(structures.items()))
        force_fields = resolve_stored_force_fields(settings.forcefield, files)
        reject_undeclared_code(force_fields, settings.allow_scripts)
        system = None if settings.system is None else (settings.system, files[settings.system])
        self.atoms, self.parameters, self._system = read_molecule(first_path, template, force_fields, system)
        for path, (structure, models) in structures.items():
            if structure.atom_names != template.atom_names:
                raise InputError(f"{path} must have the same atoms as {first_path}, in the same order")
            for model_number, positions in enumerate(models, 1):
                check_structure(
                    path + f", model {model_number}" * (len(models) > 1), positions, self.atoms, self.parameters
                )
        starts = np.concatenate([models for _, models in structures.values()])
        self.initial_structures = starts - starts.mean(1, keepdims=True)
        masses = self.parameters.masses
        super().__init__(
            [Coordinate(mass=mass, units="nm") for mass in masses.repeat(3)],
            [f"{label}.{axis}" for label in self.atoms.labels for axis in "xyz"],
        )
        self._scope = ExpressionScope(self.atoms, masses, {})
        self._restraints = [
            (restraint, restraint.parse_expression(f"model.restraints.{name}"))
            for name, restraint in settings.restraints.items()
        ]
        self._restraint_keys = [f"model.restraints.{name}" for name in settings.restraints]
        self._kernels: dict[tuple[str, bool], CpuKernel] = {}
        solvent = "implicit solvent" if self.parameters.solvents else "vacuum"
        self.description = (
            f"{len(masses)} atoms in {solvent}, with {len(self.parameters.constraints)} constraints, "
            f"from {len(starts)} structure{'s' * (len(starts) > 1)}"
        )
        if settings.allow_scripts:
            self.description += f"; executes the scripts in {', '.join(settings.allow_scripts)}"

    def verify_energy(self) -> None:
        from raysample.models.molecule.reference import compare_with_openmm

        compare_with_openmm(
            self._system, partial(self.compute_energies, with_restraints=False), self.initial_structures, self.atoms
        )

    def declare_variables(self, cv: Mapping[str, VariableSettings]) -> Mapping[str, VariableSettings]:
        variables: dict[str, VariableSettings] = {}
        for key, declared in cv.items():
            if isinstance(declared.dihedral, str) and declared.dihedral != "backbone":
                raise InputError(f"cv.{key}.dihedral: give a list of four atoms, or 'backbone'")
            for name, settings in (
                self._expand_backbone(key, declared) if declared.dihedral == "backbone" else {key: declared}
            ).items():
                if variables.setdefault(name, settings) is not settings:
                    raise InputError(f"cv.{name}: that name is also one of the backbone's dihedrals")
        if len(variables) > _MAX_VARIABLES:
            raise InputError(f"cv: at most {_MAX_VARIABLES} CVs are allowed; 'backbone' expands to {len(variables)}")
        formulae = {name: settings.parse_expression(f"cv.{name}") for name, settings in variables.items()}
        self._scope = self._scope._replace(definitions={n: f for n, f in formulae.items() if n != "energy"})
        for name, formula in formulae.items():
            if variables[name].biased and self.formulae["energy"] in set(list_ancestors([formula(self.formulae)])):
                raise InputError(f"cv.{name}: a molecule's energy cannot be biased; set biased = false")
        return variables

    def _expand_backbone(self, key: str, settings: VariableSettings) -> dict[str, VariableSettings]:
        """Create a CV per backbone dihedral. Ring dihedrals, such as proline's phi, cannot rotate and get no bias."""
        dihedrals = list(self.atoms.find_backbone_dihedrals())
        variables = {
            name: settings.model_copy(
                update={
                    "dihedral": indices,
                    "biased": settings.biased and bool(self.atoms.find_rotating_atoms(*indices[1:3])),
                }
            )
            for name, indices in dihedrals
        }
        if not variables:
            raise InputError(f"cv.{key}: the molecule has no backbone dihedrals, which need atoms named N, CA and C")
        if len(variables) < len(dihedrals):
            raise InputError(f"cv.{key}: two residues of one chain have the same number; renumber them")
        return variables

    def _compute_start_values(self, value: Value) -> Array:
        return self.evaluate_formula(value, self.initial_structures.reshape(len(self.initial_structures), -1))

    def _get_units(self, value: Value) -> str:
        natural_range = self.get_natural_range(value)
        return natural_range.units if natural_range else ""

    def check_new_run(self, variables: Sequence[Variable], observables: Mapping[str, str]) -> None:
        formulae = [variable.formula for variable in variables] + [formula for _, formula in self._restraints]
        for formula in formulae + [Expression(text, f"observables.{name}") for name, text in observables.items()]:
            check_atom_indices(formula, self.formulae, self.atoms)
        for variable in variables:
            axis = variable.axis
            if axis.units == "degrees":
                start_values = self._compute_start_values(variable.formula(self.formulae))
                check_range_in_degrees(f"cv.{axis.name}", axis.low, axis.high, start_values)
        for key, (restraint, formula) in zip(self._restraint_keys, self._restraints, strict=True):
            if self._get_units(value := formula(self.formulae)) != "degrees":
                continue
            if restraint.min is not None and restraint.max is not None:
                check_range_in_degrees(key, restraint.min, restraint.max, self._compute_start_values(value))
            for name, bound in restraint.model_dump(include={"centre", "min", "max"}, exclude_none=True).items():
                check_value_in_degrees(f"{key}.{name}", bound)

    def describe_variable(self, variable: Variable) -> str:
        value = variable.compute_value(self.formulae)
        inputs = set(list_ancestors([value]))
        descriptions = [
            f"{cv.kind}({', '.join(map(self.atoms.describe_group, cv.groups))})"
            for cv, cv_value in cast(Conformation, self.formulae).geometric_cvs.items()
            if cv_value in inputs
        ]
        if len(descriptions) > _MAX_DESCRIBED_CVS:
            descriptions[_MAX_DESCRIBED_CVS:] = [f"and {len(descriptions) - _MAX_DESCRIBED_CVS} more"]
        start_values = self._compute_start_values(value)
        extremes = " to ".join(dict.fromkeys(f"{x:.4g}" for x in (start_values.min(), start_values.max())))
        return ", ".join([*descriptions, f"starting at {extremes} {variable.axis.units}".strip()])

    def compute_quantities(self, x: Sequence[Value]) -> Conformation:
        return SymbolicConformation(
            self._scope, x, {"energy": call_external(lambda points, _: self.compute_energies(points), x)}
        )

    def minimize_energy(self, states: Array) -> Array:
        energy_function, bounds = (
            create_unconstrained_energy(self.compute_energies, self.parameters),
            np.full(len(self.coordinates), np.inf),
        )
        max_evaluations = min(_MAX_EVALUATIONS, _MAX_ATOM_EVALUATIONS // len(self.atoms))
        return minimize_lbfgs(
            lambda points: np.column_stack(energy_function(points)),
            states.astype(float),
            -bounds,
            bounds,
            max_evaluations,
        )

    def get_natural_range(self, formula: Value) -> Coordinate | None:
        return _get_natural_range(cast(Conformation, self.formulae), formula)

    def estimate_kinetics(self, formula: Value) -> CvKinetics:
        """Estimate at the initial structures, with each coordination number at its steepest: a pair at the cutoff."""
        gradients, masses = gradient(formula, self.symbols), self.parameters.masses
        terms = [derivative**2 / axis.mass for derivative, axis in zip(gradients, self.coordinates, strict=True)]
        for (kind, groups, parameters), value in cast(Conformation, self.formulae).geometric_cvs.items():
            if kind == "coordination":
                max_derivative = gradient(formula, [value])[0] * (parameters[1] / 4 / parameters[0])
                terms.append(max_derivative**2 * sum(1 / masses[list(group)].min() for group in groups))
        points = self.initial_structures.reshape(len(self.initial_structures), -1)[:8]
        # Generated structures are often symmetric.
        points = points + 3e-3 * np.random.default_rng(0).normal(size=points.shape)
        inverse_mass = float(
            np.clip(np.nan_to_num(np.median(self.evaluate_formula(sum_terms(terms), points))), 1e-4, 1e8)
        )
        return CvKinetics(inverse_mass, _MIN_REVERSAL_TIME * math.sqrt(_ROOM_KT * inverse_mass))

    def create_mean_force(self, variables: Sequence[Variable]) -> TorqueMeanForce:
        formulae = cast(Conformation, self.formulae)
        cvs = [formulae.find_geometric_cv(variable.formula(formulae)) for variable in variables]
        return TorqueMeanForce(self.atoms, cvs, [variable.axis for variable in variables])

    def create_initial_states(self, walker_count: int, rng: np.random.Generator) -> Array:
        """Cycle through the structures from a random offset, so that different actors use different ones."""
        indices = (rng.integers(len(self.initial_structures)) + np.arange(walker_count)) % len(self.initial_structures)
        return np.asarray(self.initial_structures[indices].reshape(walker_count, -1))

    def create_conformation(self, positions: terms.Field, quantities: Mapping[str, Any]) -> RecordedConformation:
        conformation: RecordedConformation = RecordedConformation(
            self._scope, positions, {**quantities, _SUM_OF_TERMS: lambda rows: conformation.sum_terms(rows)}
        )
        return conformation

    def record_energy(self, positions: terms.Field, gradients: terms.Field, with_restraints: bool = True) -> Value:
        """Kernel code: the energy, including restraints. Its gradient overwrites `gradients`."""
        limit_registers(1)
        gradients.values.fill_elements(0.0)
        energies = [terms.record_total(create_vacuum_terms(self.parameters), [positions], [gradients])]
        energies += [BornSolvent(solvent).record_energy(positions, gradients) for solvent in self.parameters.solvents]
        conformation = self.create_conformation(positions, {})
        values = [(restraint, formula(conformation)) for restraint, formula in self._restraints if with_restraints]
        restraints = sum_terms(
            restraint.compute_energy(value, _get_natural_range(conformation, value)) for restraint, value in values
        )
        conformation.accumulate_gradient(restraints, gradients)
        return sum_terms([*energies, restraints])

    def compute_isomer_barrier(self, quantities: Quantities) -> Operand:
        """A restraint on a dihedral about an amide bond takes precedence."""
        restrained = self.compute_quantities(self.symbols)
        for _, formula in self._restraints:
            formula(restrained)
        dihedrals = (cv.groups for cv in restrained.geometric_cvs if cv.kind == "dihedral")
        free_bonds = {frozenset(groups[1] + groups[2]) for groups in dihedrals}
        barriers = create_amide_barriers(self.atoms, self.initial_structures, free_bonds)
        return quantities[_SUM_OF_TERMS](barriers) if len(barriers.rows) else 0.0

    def _record_energy_program(self, with_restraints: bool) -> Program:
        def record_body() -> None:
            positions, gradients = (
                terms.Field(PerWalker(name, len(self.coordinates))) for name in ("position", "slope")
            )
            PerWalker("energy").value = self.record_energy(positions, gradients, with_restraints)

        return Program(record_body)

    def compute_energies(
        self, points: Array, precision: str = "double", with_restraints: bool = True
    ) -> tuple[Array, Array]:
        """Compute the energy and its gradient at each row of `points`, with the walkers' kernel code."""
        from raysample.lanes.cpu.kernel import CpuKernel

        key = precision, with_restraints and bool(self._restraints)
        if key not in self._kernels:
            self._kernels[key] = CpuKernel(self._record_energy_program(with_restraints), precision, 1)
        kernel, row_count = self._kernels[key], len(points)
        inputs = {"position": points, "slope": np.zeros(points.shape), "energy": np.zeros((row_count, 1))}
        arrays = {name: kernel.pack_state(name, rows) for name, rows in inputs.items()}
        kernel(row_count, arrays)
        return kernel.unpack_state(arrays["energy"], row_count)[:, 0], kernel.unpack_state(arrays["slope"], row_count)


def _get_natural_range(conformation: Conformation, value: Value) -> Coordinate | None:
    cv = conformation.find_geometric_cv(value)
    return NATURAL_RANGES[cv.kind] if cv else None
