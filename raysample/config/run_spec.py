"""A config's model, dynamics and method, built and joined into one kernel program."""

import math
from functools import cached_property, partial

import numpy as np

from raysample.arrays import Arrays
from raysample.config.settings import Config
from raysample.config.system_spec import build_system_spec
from raysample.dynamics.base import AdaptiveComponent
from raysample.errors import InputError
from raysample.lanes import Kind, PerWalker, Program, RandomStreams, Table
from raysample.lanes.cuda.plan import KernelPlan, plan_kernel, select_options
from raysample.limits import MAX_STATE_ELEMENTS
from raysample.methods.base import LARGE_WALKER_COUNT, MAX_GROUP_COUNT, Method
from raysample.methods.binned import BinnedMethod
from raysample.methods.minimum import track_minimum
from raysample.methods.subsampling import subsample_sweeps
from raysample.models.base import ContinuousModel

_MIN_GROUP_COUNT, _MAX_GROUP_ELEMENTS = 8, 2**19
_EQUILIBRATION_WALKERS_PER_REGISTER = 16
_MIN_PRODUCTION_RATIO = 4  # of the production walker count to the default or equilibration count
# Threads per GPU multiprocessor: the count that hides all latency, and the maximum that does not slow each walker.
_GPU_SATURATING_THREADS, _GPU_LOW_LATENCY_THREADS = 1024, 128
_GPU_EQUILIBRATION_WALKERS = 128  # about one thread block per multiprocessor of a large GPU
_MIN_GPU_EQUILIBRATION_THREADS = 128  # per walker
_GPU_STATE_BYTES = 2**28


class RunSpec(AdaptiveComponent):
    """The constructor raises every config validation error that can be detected without sampling."""

    def __init__(self, config: Config) -> None:
        self.config = config
        system_spec = build_system_spec(config)
        self.model, self.variables = system_spec.model, system_spec.variables
        self.method = config.method.build_method(system_spec)
        self.dynamics = config.dynamics.build_dynamics(self.method)
        self._components = self.method, self.dynamics.tuner
        states = self.create_initial_state(8, np.random.default_rng(0)).values()
        walker_elements = sum(state.shape[1] for state in states)
        self.walker_bytes = sum(state.shape[1] * min(state.itemsize, 4) for state in states)
        if walker_elements * max(config.cpu_walker_count, config.run.walkers or 0) > MAX_STATE_ELEMENTS:
            raise InputError(
                f"run.walkers: at most {MAX_STATE_ELEMENTS // walker_elements:,} walkers per actor are supported, "
                f"since each walker of this model has {walker_elements:,} state elements"
            )
        self.program = Program(partial(self._record_kernel, self.method))

    def _record_kernel(self, method: Method) -> None:
        random, group = RandomStreams(), PerWalker("group", kind=Kind.INT, in_place=True).value
        sweep_count = Table("sweeps", kind=Kind.INT)[0]
        sweeps = track_minimum(self.dynamics.record_sweeps(sweep_count, random), self.model)
        method.tally_sweeps(subsample_sweeps(sweeps, sweep_count, method.tally_interval), group, random)

    @cached_property
    def gpu_threads_per_walker(self) -> int:
        return select_options(self.program, self.config.run.precision, False).threads_per_walker

    @cached_property
    def gpu_method(self) -> Method:
        has_many_walkers = (
            self.gpu_threads_per_walker == 1 and (self.config.run.walkers or math.inf) >= LARGE_WALKER_COUNT
        )
        return self.method.adapt_to_many_walkers() if has_many_walkers else self.method

    def plan_gpu_kernel(self, max_shared_bytes_per_block: int) -> KernelPlan:
        """Accept a longer compile time for a faster kernel only if equilibration walkers sample during compilation."""
        precision = self.config.run.precision
        options = select_options(self.program, precision, bool(self.equilibration_walker_count))
        return plan_kernel(
            partial(self._record_kernel, self.gpu_method), precision, options, max_shared_bytes_per_block
        )

    @property
    def uses_gpu_equilibration(self) -> bool:
        """A GPU walker is faster than a CPU lane if it has a thread block, and slower if it has a single thread."""
        return self.config.run.device == "cuda" and self.gpu_threads_per_walker >= _MIN_GPU_EQUILIBRATION_THREADS

    def format_summary(self) -> str:
        config, run = self.config, self.config.run
        rules = {"error": config.target_error, "seconds": config.stop.seconds, "steps": config.stop.steps}
        limits = [f"{name} {value:g}" for name, value in rules.items() if value]
        step_size = self.dynamics.fixed_step or config.dynamics.step
        step_text = f"a step of {step_size:g}" if step_size else "a tuned step"
        lines = [
            ("model", self.model.description),
            (
                "dynamics",
                config.dynamics.kind + (f", with {step_text}" if isinstance(self.model, ContinuousModel) else ""),
            ),
            ("method", self.method.description),
            *(
                ("cv", "; ".join(filter(None, [cv.axis.format_summary(), self.model.describe_variable(cv)])))
                for cv in self.variables
            ),
            *(("observable", name) for name in config.observables),
            ("walkers", self._describe_walkers()),
            (
                "units",
                f"free energies in {config.model.units.energy}, in which kT = {config.kT:g}"
                if config.method.is_canonical
                else "entropies in k_B, temperatures in the energy's own units",
            ),
            ("precision", run.precision),
            (
                "stops at",
                " or ".join(filter(None, [self.method.stop_condition, *limits])) or "raysample stop",
            ),
        ]
        return "\n".join(f"{name:<12}{text}" for name, text in lines)

    def _describe_walkers(self) -> str:
        run = self.config.run
        actor_text = f"{run.actors} actors" if run.actors else "as many actors as fit"
        text = f"{self.config.cpu_walker_count} in each of {actor_text}"
        if run.device == "cuda":
            cpu_text = (
                f", and {self.config.cpu_walker_count} in each of {run.cpu_actors} on CPUs" if run.cpu_actors else ""
            )
            text = f"{run.walkers or 'as many as suit a GPU'} in each of {actor_text}, one to a GPU{cpu_text}"
            if self.gpu_threads_per_walker > 1:
                text += f"; a GPU gives each walker {self.gpu_threads_per_walker} threads"
        return text + (
            f"; each actor starts with up to {self.equilibration_walker_count} pilots"
            if self.equilibration_walker_count
            else ""
        )

    @cached_property
    def equilibration_walker_count(self) -> int:
        """The initial walker count of an actor, or 0 if the run has no equilibration stage.

        It is the total lane count of the actor's threads, since fewer walkers would not mix faster, and at least
        `group_count`.
        """
        run = self.config.run
        if not (isinstance(self.method, BinnedMethod) and self.method.uses_equilibration_walkers):
            return 0
        lane_count = _EQUILIBRATION_WALKERS_PER_REGISTER * self.program.max_register_count * run.threads
        count = max(
            run.pilots or (_GPU_EQUILIBRATION_WALKERS if self.uses_gpu_equilibration else lane_count),
            self.group_count,
            run.threads,
        )
        production_count = self.config.cpu_walker_count if run.device == "cpu" else run.walkers or math.inf
        default_count = self.config.model.get_walkers_per_thread(self.config.files) * run.threads
        return (
            count
            if production_count >= (count + 1 if run.pilots else _MIN_PRODUCTION_RATIO * max(count, default_count))
            else 0
        )

    def count_gpu_walkers(self, multiprocessor_count: int, resident_walker_count: int) -> int:
        """Use at most `resident_walker_count` walkers per multiprocessor, since additional walkers would be queued.

        Without an equilibration stage every walker must mix independently, so the step rate per walker matters more
        than the walker count.
        """
        latency_bound_count = max(_GPU_LOW_LATENCY_THREADS // self.gpu_threads_per_walker, 1)
        saturating_count = _GPU_SATURATING_THREADS // self.gpu_threads_per_walker
        target_count = multiprocessor_count * min(
            saturating_count if self.equilibration_walker_count else latency_bound_count, resident_walker_count
        )
        max_count = max(_GPU_STATE_BYTES // self.walker_bytes // _GPU_LOW_LATENCY_THREADS, 1) * _GPU_LOW_LATENCY_THREADS
        return self.config.run.walkers or min(max(target_count, MAX_GROUP_COUNT), max_count)

    @cached_property
    def group_count(self) -> int:
        """Independent walker groups for the error bars. A large grid has fewer: its RMS error averages more bins."""
        max_count = _MAX_GROUP_ELEMENTS // (self.method.row_count * len(self.method.columns))
        return min(max(1 << max(max_count.bit_length() - 1, 0), _MIN_GROUP_COUNT), MAX_GROUP_COUNT)

    def create_initial_state(self, walker_count: int, rng: np.random.Generator) -> Arrays:
        return self.dynamics.create_initial_state(walker_count, rng) | self.method.create_walker_state(walker_count)

    def create_initial_bias(self) -> Arrays:
        return {
            name: array for component in self._components for name, array in component.create_initial_bias().items()
        }

    def build_tables(self, bias: Arrays) -> Arrays:
        return {name: array for component in self._components for name, array in component.build_tables(bias).items()}

    def get_sum_row_counts(self) -> dict[str, int]:
        return {
            name: rows
            for component in self._components
            for name, rows in component.get_sum_row_counts().items()
            if rows
        }

    def reduce_sums(self, sums: Arrays, bias: Arrays) -> Arrays:
        return {
            name: array for component in self._components for name, array in component.reduce_sums(sums, bias).items()
        }

    def refit_bias(self, bias: Arrays, sums_since_refit: Arrays, time_weighted_sums: Arrays) -> Arrays:
        return bias | {
            name: array
            for component in self._components
            for name, array in component.refit_bias(bias, sums_since_refit, time_weighted_sums).items()
        }

    def check_totals(self, totals: Arrays) -> None:
        for component in reversed(self._components):
            component.check_totals(totals)

    def compute_metrics(self, totals: Arrays) -> dict[str, float]:
        return {
            name: value for component in self._components for name, value in component.compute_metrics(totals).items()
        }
