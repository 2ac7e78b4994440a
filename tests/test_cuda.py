"""Every kernel variant compiles and assembles for a GPU. These tests need the `cuda` extra, but no GPU."""

import re

import pytest
from kinds import KERNEL_CASES, assert_gpu_matches_cpu, create_peptide_run_spec, create_run_spec
from mock_gpu import MockDevice

pytest.importorskip("numba_cuda")

from cuda.core import Linker, LinkerOptions, ObjectCode

from raysample.errors import RunError
from raysample.lanes.cuda import build, compiler

HOPPER, HOPPER_SHARED_BYTES = (9, 0), 227 * 1024


def build_kernel(kind, capability=HOPPER):
    """Return the PTX and the machine code of the kernel that a run would launch, without loading it onto a GPU."""
    ptx = compiler.compile_ptx(create_run_spec(kind).plan_gpu_kernel(HOPPER_SHARED_BYTES), capability)
    return ptx, compiler.assemble_ptx(ptx, capability)


def measure_local_bytes(plan):
    """Return the local memory per thread of the assembled kernel, including spilled registers."""
    ptx = ObjectCode.from_ptx(compiler.compile_ptx(plan, HOPPER).encode())
    linker = Linker(ptx, options=LinkerOptions(arch="sm_90", verbose=True))
    linker.link("cubin")
    return sum(map(int, re.search(r"(\d+) stack,.* (\d+) bytes lmem", linker.get_info_log()).groups()))


@pytest.mark.parametrize("kind", KERNEL_CASES)
def test_kernel_assembles_and_uses_double_precision_only_for_sums(kind):
    ptx, machine_code = build_kernel(kind)
    assert machine_code.startswith(b"\x7fELF")
    double_ops = set(re.findall(r"^\s*(?:@!?%p\d+\s+)?([a-z]+)[\w.]*\.f64", ptx, re.MULTILINE))
    assert double_ops & {"atom", "red"}
    assert (double_ops <= {"atom", "red", "cvt", "mov", "selp"}) == (not kind.endswith("double"))
    assert not re.search(r"^\s*(ld|st|atom|red)\.(?!global|shared|local|param|const)", ptx, re.MULTILINE), (
        "the PTX uses generic addressing, which is slow"
    )


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (10, 0), (12, 0)])
@pytest.mark.parametrize("kind", ["ising32", "ala2_solvent"])
def test_kernel_assembles_for_each_compute_capability(kind, capability):
    ptx, machine_code = build_kernel(kind, capability)
    assert machine_code.startswith(b"\x7fELF")
    assert ".target sm_{}{}".format(*capability) in ptx
    assert "shfl.sync.idx" in ptx and ("vote.sync.ballot" if kind == "ising32" else ".shared.") in ptx


def test_small_model_uses_no_local_memory_or_byte_loads():
    ptx, _ = build_kernel("mueller")
    assert not re.search(r"ld\.local|ld\.global[\w.]*\.[bsu]8", ptx)


@pytest.mark.parametrize(
    "kind", ["mueller", "mueller-double", "no-cv", "hebbian", "queens", "ala2", "duffing_anneal", "tensor-abf-langevin"]
)
def test_emulated_warps_match_cpu(kind, monkeypatch):
    MockDevice(in_warps=True).install_patches(monkeypatch)
    assert_gpu_matches_cpu(kind, monkeypatch)


@pytest.mark.parametrize(
    ("kind", "threads_per_walker"),
    [("ala2_solvent", 64), ("ala4", 32), ("ala2-extended", 32), ("ala2-anneal", 32), ("lj13", 32), ("polymer", 32)],
)
def test_emulated_blocks_match_cpu(kind, threads_per_walker, monkeypatch):
    MockDevice().install_patches(monkeypatch, threads_per_walker)
    assert_gpu_matches_cpu(kind, monkeypatch)


@pytest.mark.parametrize("has_solvent", [False, True])
@pytest.mark.parametrize("residue_count", [1, 2, 9, 29])
def test_molecule_of_up_to_302_atoms_uses_no_local_memory(residue_count, has_solvent):
    plan = create_peptide_run_spec(residue_count, has_solvent, "run.device=cuda").plan_gpu_kernel(HOPPER_SHARED_BYTES)
    assert measure_local_bytes(plan) == 0


def test_compiler_failure_is_reported_without_traceback():
    with pytest.raises(RunError, match="compiler exited with status 1") as error_info:
        build.run_compiler(create_run_spec("mueller").plan_gpu_kernel(2**16), (1000, 0))
    assert "Traceback" not in str(error_info.value)


def test_emulated_unrolled_molecule_matches_cpu(monkeypatch):
    MockDevice(in_warps=True).install_patches(monkeypatch, unrolls_terms=True)
    assert_gpu_matches_cpu("ala2", monkeypatch)


def test_cache_compiles_once_for_each_kernel_and_capability(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSAMPLE_CACHE", str(tmp_path))
    capabilities, run_compiler = [], build.run_compiler
    monkeypatch.setattr(build, "run_compiler", lambda plan, cc: capabilities.append(cc) or run_compiler(plan, cc))

    def load_kernel(capability, *overrides):
        return build.load_or_compile_kernel(create_run_spec("mueller", *overrides).plan_gpu_kernel(2**16), capability)

    machine_code = load_kernel(HOPPER)
    assert machine_code.startswith(b"\x7fELF")
    assert load_kernel(HOPPER, "seed=2", "stop.error=1") == machine_code
    assert load_kernel(HOPPER, "dynamics.temperature=20") != machine_code
    assert load_kernel((8, 0)) != machine_code
    assert capabilities == [HOPPER, HOPPER, (8, 0)]
