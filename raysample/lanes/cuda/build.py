"""A kernel's machine code, from the disk cache or from a compiler process.

An in-process compiler would hold the GIL and numba's compiler lock while equilibration walkers sample, and could not
be terminated.
"""

import atexit
import os
import pickle
import subprocess
import sys
from importlib.metadata import version

from raysample.errors import RunError
from raysample.lanes.cache import load_or_build_binary
from raysample.lanes.cuda.plan import KernelPlan

type Capability = tuple[int, int]
KERNEL_NAME = "advance"


def run_compiler(plan: KernelPlan, capability: Capability) -> bytes:
    command = sys.executable, "-P", "-m", "raysample.lanes.cuda.compiler"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipe = subprocess.PIPE
    # Start a new session, because a signal to the run's process group is a stop request, not a compiler failure.
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True)
    atexit.register(process.kill)
    machine_code, stderr = process.communicate(pickle.dumps((plan, capability)))
    atexit.unregister(process.kill)
    if process.returncode:
        reason = " ".join(stderr.decode(errors="replace").split())[-400:]
        raise RunError(f"the GPU's compiler exited with status {process.returncode} ({reason}); use --device cpu")
    return machine_code


def load_or_compile_kernel(plan: KernelPlan, capability: Capability) -> bytes:
    description = repr((version("numba-cuda"), capability, plan.format_cache_key()))
    return load_or_build_binary(description, lambda: run_compiler(plan, capability))
