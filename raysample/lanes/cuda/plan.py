"""The mapping of a program's walkers to GPU threads, and of its arrays to shared memory."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from raysample.arrays import Array
from raysample.errors import InputError
from raysample.lanes.cuda.instructions import GpuInstructionList
from raysample.lanes.instructions import InstructionList
from raysample.lanes.maths import PRECISIONS
from raysample.lanes.program import Program, RecordingOptions

WARP_SIZE = 32
ACCESS_OPS = ("load", "store", "add_to")  # their first two arguments are an array and an index
_MAX_UNROLLED_COUNT = 8
_TERMS_PER_THREAD, _MAX_THREADS_PER_WALKER = 4, 512
_MIN_TERM_BYTES_FOR_A_BLOCK = 96 * 4  # about 28 atoms in single precision, whose arrays exceed a thread's shared memory
_MIN_TERMS_WITH_SERIAL_LOOPS = 512
# Limits for the mapping with one thread per walker:
_MAX_SHARED_BYTES_PER_THREAD = 2048  # more would leave too few warps resident
_MAX_CACHED_BITS = 1536  # the size of a binary array in shared memory, so that 32 warps' arrays fit a multiprocessor
_RESIDENT_LATTICE_WARPS = 32  # lattice moves are chains of dependent instructions, and need few registers
_MAX_ARRAY_REGISTERS = 84  # a third of a thread's registers; with twice as many, the assembler sometimes spills
_UNROLLED_WARP_COUNT = 8  # the maximum warp count at 255 registers per thread


@dataclass(frozen=True)
class KernelPlan:
    """A picklable mapping with either one thread block per walker or one thread per walker."""

    instruction_list: InstructionList
    constant_tables: dict[str, Array]
    options: RecordingOptions
    # Arrays are keyed by the index of their "allocate". Offsets and counts are in shared-memory elements per walker.
    shared_offsets: dict[int, int] = field(default_factory=dict)
    shared_element_count: int = 0
    resolutions: dict[int, float] = field(default_factory=dict)  # for each array that fixed-point sums follow
    cached_buffer: str | None = None  # a binary buffer with a working copy at the start of shared memory
    walkers_per_block: int = 1

    @property
    def threads_per_walker(self) -> int:
        return self.options.threads_per_walker

    @property
    def threads_per_block(self) -> int:
        return self.walkers_per_block * self.threads_per_walker

    @property
    def shared_bytes_per_walker(self) -> int:
        """Every element of shared memory is as wide as a real."""
        return self.shared_element_count * np.dtype(self.instruction_list.precision.dtype).itemsize

    @property
    def shared_bytes_per_block(self) -> int:
        return self.walkers_per_block * self.shared_bytes_per_walker

    @property
    def launch_bounds(self) -> tuple[int, ...]:
        """The threads per block and, optionally, the minimum resident block count, which limits register use."""
        return (self.threads_per_block, _RESIDENT_LATTICE_WARPS) if self.cached_buffer else (self.threads_per_block,)

    @property
    def argument_count(self) -> int:
        """The number of kernel arguments, as described in `GpuEmitter`."""
        return sum(3 if buffer.role == "sums" else 1 for buffer in self.instruction_list.buffers.values())

    def format_cache_key(self) -> str:
        """Return a key that is equal only for plans that compile to the same code."""
        layout = self.options, self.shared_offsets, self.shared_element_count, self.launch_bounds
        return repr(
            (layout, self.instruction_list.precision, self.instruction_list.buffers, self.instruction_list.instructions)
        )


def select_options(program: Program, precision: str, may_unroll_terms: bool) -> RecordingOptions:
    """Select the options from the model's term count. Unrolled terms take several times as long to compile."""
    term_count, options = program.max_term_count, RecordingOptions(max_unrolled_count=_MAX_UNROLLED_COUNT)
    if program.has_serial_coordinate_loops:
        return options._replace(threads_per_walker=WARP_SIZE if term_count >= _MIN_TERMS_WITH_SERIAL_LOOPS else 1)
    if term_count * np.dtype(PRECISIONS[precision].dtype).itemsize < _MIN_TERM_BYTES_FOR_A_BLOCK:
        return options._replace(unrolls_terms=may_unroll_terms and term_count > 0 and precision == "single")
    thread_count = 1 << (term_count // _TERMS_PER_THREAD).bit_length() - 1
    return options._replace(threads_per_walker=min(max(thread_count, WARP_SIZE), _MAX_THREADS_PER_WALKER))


def plan_kernel(
    body: Callable[[], None], precision: str, options: RecordingOptions, max_shared_bytes_per_block: int
) -> KernelPlan:
    program = Program(body, options)
    plan = KernelPlan(GpuInstructionList(program, PRECISIONS[precision]), program.constant_tables, options)
    if options.threads_per_walker == 1:
        return _plan_threads(plan, max_shared_bytes_per_block)
    plan = _plan_block(plan)
    if plan.shared_bytes_per_block > max_shared_bytes_per_block:
        raise InputError(
            f"run.device: a walker of this model needs {plan.shared_bytes_per_block:,} bytes of shared memory, "
            f"and this GPU has {max_shared_bytes_per_block:,} for a block; use --device cpu"
        )
    return plan


def _plan_block(plan: KernelPlan) -> KernelPlan:
    """The first elements of shared memory hold a partial sum from each warp."""
    if plan.instruction_list.precision.dtype == np.float32:
        declarations = (
            instruction for instruction in plan.instruction_list.instructions if instruction.op == "resolution"
        )
        plan = replace(plan, resolutions={declaration.args[0]: declaration.data for declaration in declarations})
    return _allocate_shared_memory(
        plan, _select_shared_arrays(plan.instruction_list), plan.threads_per_walker // WARP_SIZE
    )


def _plan_threads(plan: KernelPlan, max_shared_bytes_per_block: int) -> KernelPlan:
    """Arrays that are too large for shared memory are in local memory."""
    instruction_list, plan = plan.instruction_list, replace(plan, walkers_per_block=WARP_SIZE)
    arrays = (instruction_list.instructions[index] for index, _ in _count_accesses(instruction_list).most_common())
    buffers = (array.data for array in arrays if array.op == "walkers")
    cached = next((buffer for buffer in buffers if buffer.is_binary and buffer.width <= _MAX_CACHED_BITS), None)
    shared_plan = _allocate_shared_memory(
        plan, _select_shared_arrays(instruction_list), -(-cached.width // WARP_SIZE) if cached else 0
    )
    if shared_plan.shared_bytes_per_walker > min(_MAX_SHARED_BYTES_PER_THREAD, max_shared_bytes_per_block // WARP_SIZE):
        return plan
    warp_count = 1
    if plan.options.unrolls_terms:
        warp_count = min(_UNROLLED_WARP_COUNT, max_shared_bytes_per_block // max(shared_plan.shared_bytes_per_block, 1))
    return replace(shared_plan, cached_buffer=cached.name if cached else None, walkers_per_block=warp_count * WARP_SIZE)


def _allocate_shared_memory(plan: KernelPlan, arrays: list[int], element_count: int) -> KernelPlan:
    """Assign offsets to `arrays` after the first `element_count` elements of shared memory."""
    offsets = {}
    for index in arrays:
        offsets[index] = element_count
        element_count += plan.instruction_list.instructions[index].data * (2 if index in plan.resolutions else 1)
    return replace(plan, shared_offsets=offsets, shared_element_count=element_count)


def _count_accesses(instruction_list: InstructionList) -> Counter[int]:
    return Counter(instruction.args[0] for instruction in instruction_list.instructions if instruction.op in ACCESS_OPS)


def _select_shared_arrays(instruction_list: InstructionList) -> list[int]:
    """Select the arrays that cannot be in registers: those with a run-time index, and the least accessed others."""
    instructions, register_count = instruction_list.instructions, 0
    accesses = (instruction.args[:2] for instruction in instructions if instruction.op in ACCESS_OPS)
    shared_arrays = {array for array, index in accesses if instructions[index].op != "constant"}
    for array, _ in _count_accesses(instruction_list).most_common():
        if instructions[array].op == "allocate" and instructions[array].data > 1 and array not in shared_arrays:
            register_count += instructions[array].data
            if register_count > _MAX_ARRAY_REGISTERS:
                shared_arrays.add(array)
    return sorted(array for array in shared_arrays if instructions[array].op == "allocate")
