"""A mock GPU: the kernel code is compiled for the CPU, and runs on memory that the host cannot access directly.

The mock replaces the device-specific instructions and the CUDA API calls, so it does not test those.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from raysample.config import run_spec
from raysample.lanes.buffers import allocate_aligned_zeros
from raysample.lanes.cuda import kernel as gpu_kernels
from raysample.lanes.cuda.block_mapping import BlockEmitter
from raysample.lanes.cuda.emitter import DOUBLE
from raysample.lanes.cuda.plan import WARP_SIZE
from raysample.lanes.cuda.thread_mapping import ThreadEmitter
from raysample.lanes.emitter import I32, I64, Emitter
from raysample.lanes.program import RecordingOptions
from raysample.lanes.values import Kind

_LIBC = ctypes.CDLL(None)
_BARRIER_BYTES = 64  # at least the size of a pthread_barrier_t
_SHARED_MEMORY, _EXCHANGE_WORDS, _BARRIERS = range(3)  # the addresses in a block's context


class _CpuInstructions:
    """CPU versions of the device instructions. Each CUDA thread is an OS thread, so they are unsynchronised."""

    emit_rsqrt = Emitter.emit_rsqrt

    def call_intrinsic(self, name, args, flags=()):
        return Emitter.call_intrinsic(self, {"fmin": "minnum", "fmax": "maxnum"}.get(name, name), args, flags)

    def emit_hardware(self, instruction, *args):
        name = instruction.data.partition(".")[0]
        if name == "div":
            return self.builder.fdiv(*args)
        if name == "rsqrt":
            return self.emit_rsqrt(instruction, *args)
        return self.call_intrinsic({"ex2": "exp2", "lg2": "log2"}.get(name, name), args)

    def add_atomically(self, address, term):
        self.builder.atomic_rmw("fadd", address, term, "monotonic")

    def add_to_sums(self, address, term):
        self.add_atomically(address, self.builder.fpext(term, DOUBLE))

    def make_address_opaque(self, address):
        return address

    pin_value = make_address_opaque

    def round_to_integer(self, value):
        return self.builder.fptosi(self.call_intrinsic("rint", [value]), I32)

    def get_shared_memory(self):
        return self.builder.inttoptr(self.context[_SHARED_MEMORY], self.get_element_type(Kind.REAL).as_pointer())

    def _wait_at_barrier(self, index):
        builder = self.builder
        wait_address = I64(ctypes.cast(_LIBC.pthread_barrier_wait, ctypes.c_void_p).value)
        barrier = builder.add(self.context[_BARRIERS], builder.mul(builder.zext(index, I64), I64(_BARRIER_BYTES)))
        builder.call(builder.inttoptr(wait_address, ir.FunctionType(I32, [I64]).as_pointer()), [barrier])

    def synchronize_block(self):
        self._wait_at_barrier(I32(0))

    def _exchange_words(self, word, lanes):
        builder = self.builder
        words = builder.inttoptr(self.context[_EXCHANGE_WORDS], I32.as_pointer())
        first_thread, warp_barrier = (
            builder.sub(self.thread, self.lane),
            builder.add(builder.udiv(self.thread, I32(WARP_SIZE)), I32(1)),
        )
        builder.store(word, builder.gep(words, [self.thread]))
        self._wait_at_barrier(warp_barrier)
        received = [builder.load(builder.gep(words, [builder.add(first_thread, lane)])) for lane in lanes]
        self._wait_at_barrier(warp_barrier)
        return received

    def shuffle_word(self, word, lane):
        return self._exchange_words(word, [lane])[0]

    def take_ballot(self, condition):
        bit = self.builder.shl(self.builder.zext(condition, I32), self.lane)
        return reduce(self.builder.or_, self._exchange_words(bit, map(I32, range(WARP_SIZE))))


class _ConcurrentThreads(_CpuInstructions, ThreadEmitter):
    pass


class _ConcurrentBlock(_CpuInstructions, BlockEmitter):
    pass


class _SequentialThreads(_CpuInstructions, ThreadEmitter):
    """Runs lanes sequentially, each as a warp of width 1. Every kernel is valid at any width."""

    def emit_first_lane(self, instruction, value):
        return value

    emit_any_lane = emit_first_lane
    add_warp_sums = add_transposed_sums = ThreadEmitter.add_row_to_sums

    def synchronize_block(self):
        """No other thread is running."""

    def copy_words(self, source, target, word_count):
        cgutils.memcpy(self.builder, target, source, I64(word_count))

    def store_bit(self, address, bit):
        builder = self.builder
        lane_bit = builder.shl(I32(1), self.lane)
        other_bits = builder.and_(builder.load(address), builder.not_(lane_bit))
        builder.store(builder.or_(other_bits, builder.select(bit, lane_bit, I32(0))), address)


def _compile_for_cpu(plan, emitter_type):
    @intrinsic
    def run_thread(typing_context, arguments, block_context, block, thread):
        def codegen(context, builder, signature, args):
            def load_all(position, count):
                data = context.make_array(signature.args[position])(context, builder, args[position]).data
                return [builder.load(builder.gep(data, [I32(index)])) for index in range(count)]

            emitter = emitter_type(builder, plan, load_all(0, plan.argument_count), *args[2:])
            emitter.context = load_all(1, 3)
            emitter.translate_program()

        return numba.void(arguments, block_context, numba.int64, numba.int32), codegen

    @numba.njit("void(int64[::1], int64[::1], int64, int32, int32)", nogil=True)
    def run_threads(arguments, block_context, block, first_thread, end_thread):
        for thread in range(first_thread, end_thread):
            run_thread(arguments, block_context, block, thread)

    return run_threads


class _MockFunction:
    def __init__(self, device, plan, run_threads):
        self._device, self._plan, self._run_threads = device, plan, run_threads
        self.resident_block_count = device.resident_thread_count // plan.threads_per_block

    def launch_kernel(self, block_count, arguments):
        thread_count = self._plan.threads_per_block
        self._device.launched_thread_counts.append(block_count * thread_count)
        with ThreadPoolExecutor(thread_count) as executor:
            for block in range(block_count):
                self._run_block(executor, np.array(arguments, np.int64), block, thread_count)

    def _run_block(self, executor, arguments, block, thread_count):
        shared_memory = np.full(self._plan.shared_bytes_per_block + 8, 0xFF, np.uint8)  # NaNs, until written
        words, barriers = (
            np.zeros(thread_count, np.int32),
            allocate_aligned_zeros((1 + thread_count // WARP_SIZE, _BARRIER_BYTES), "u1"),
        )
        context = np.array([array.ctypes.data for array in (shared_memory, words, barriers)], np.int64)
        if not self._device.is_concurrent(self._plan):
            self._run_threads(arguments, context, block, 0, thread_count)
            return
        for index, barrier in enumerate(barriers):
            _LIBC.pthread_barrier_init(ctypes.c_void_p(barrier.ctypes.data), None, WARP_SIZE if index else thread_count)
        list(executor.map(lambda t: self._run_threads(arguments, context, block, t, t + 1), range(thread_count)))


class _Memory:
    def __init__(self, array):
        self.device_array = allocate_aligned_zeros(array.shape, array.dtype)
        self.device_array[:] = array


class MockDevice:
    multiprocessor_count, resident_thread_count, max_shared_bytes_per_block = 1, 2048, 2**16
    _compiled = {}

    def __init__(self, in_warps=False):
        """Unless `in_warps` is set, the threads of different walkers run sequentially, which is much faster."""
        self._in_warps, self.launched_thread_counts, self.downloaded_bytes = in_warps, [], 0

    def install_patches(self, monkeypatch, threads_per_walker=1, unrolls_terms=False):
        if threads_per_walker > 1 or unrolls_terms:
            monkeypatch.setattr(
                run_spec, "select_options", lambda *args: RecordingOptions(threads_per_walker, 8, unrolls_terms)
            )
        monkeypatch.setattr(gpu_kernels, "count_gpus", lambda: 1)
        monkeypatch.setattr(gpu_kernels, "open_gpu", lambda gpu_index: self)
        return self

    def is_concurrent(self, plan):
        return self._in_warps or plan.threads_per_walker > 1

    def compile_kernel(self, plan):
        thread_emitter = _ConcurrentThreads if self._in_warps else _SequentialThreads
        emitter_type = _ConcurrentBlock if plan.threads_per_walker > 1 else thread_emitter
        key = emitter_type, plan.format_cache_key()
        self._compiled[key] = self._compiled.get(key) or _compile_for_cpu(plan, emitter_type)
        return self._compiled[key]

    def load_kernel(self, plan, machine_code):
        return _MockFunction(self, plan, machine_code)

    def upload_array(self, array):
        assert array.ndim == 1 and array.size
        return _Memory(array)

    def download_array(self, memory, start, stop):
        assert 0 <= start < stop <= len(memory.device_array)
        self.downloaded_bytes += memory.device_array[start:stop].nbytes
        return np.array(memory.device_array[start:stop])

    def clear_memory(self, memory):
        memory.device_array.fill(0)

    def get_address(self, memory):
        return memory.device_array.ctypes.data
