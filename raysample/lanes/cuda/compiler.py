"""Compiles a `KernelPlan` to GPU machine code. This needs the `cuda` extra, but no GPU."""

import pickle
import re
import sys
from typing import Any

import numba_cuda  # noqa: F401  Without it, `numba.cuda` is numba's own older target.
from cuda.core import Program, ProgramOptions
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import intrinsic

from raysample.lanes.cuda.block_mapping import BlockEmitter
from raysample.lanes.cuda.build import KERNEL_NAME, Capability
from raysample.lanes.cuda.plan import KernelPlan
from raysample.lanes.cuda.thread_mapping import ThreadEmitter


def compile_ptx(plan: KernelPlan, capability: Capability) -> str:
    """The kernel's parameters are the `arguments` of `GpuEmitter`, as 64-bit integers."""
    emitter_class = BlockEmitter if plan.threads_per_walker > 1 else ThreadEmitter
    arguments_type = types.UniTuple(types.int64, plan.argument_count)

    def define_intrinsic(typing_context: Any, arguments: Any, block: Any, thread: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
            values = [builder.extract_value(args[0], index) for index in range(plan.argument_count)]
            emitter_class(builder, plan, values, *args[1:]).translate_program()

        return types.void(arguments_type, types.int64, types.int32), generate_code

    advance_walker = intrinsic(define_intrinsic)

    def advance(arguments: Any) -> None:
        advance_walker(arguments, cuda.blockIdx.x, cuda.threadIdx.x)

    signature = types.void(arguments_type)
    ptx, _ = cuda.compile_ptx(advance, signature, cc=capability, launch_bounds=plan.launch_bounds)
    (mangled_name,) = re.findall(r"\.entry (\S+?)\(", ptx)
    return str(ptx).replace(mangled_name, KERNEL_NAME)


def assemble_ptx(ptx: str, capability: Capability) -> bytes:
    options = ProgramOptions(arch="sm_{}{}".format(*capability))
    return bytes(Program(ptx, "ptx", options).compile("cubin").code)


def main() -> None:
    """Read a pickled plan and capability from standard input, and write the machine code to standard output."""
    plan, capability = pickle.load(sys.stdin.buffer)
    try:
        sys.stdout.buffer.write(assemble_ptx(compile_ptx(plan, capability), capability))
    except Exception as error:  # CUDA's errors share no base class
        sys.exit(str(error))


if __name__ == "__main__":
    main()
