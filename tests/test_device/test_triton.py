"""The Triton kernels with no GPU: interpreted beside the CPU's solver, and compiled for two architectures.

Triton reads its mode on import, so this file runs itself as a script for each.
"""

import os
import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import torch

from sw_lightning.transport import Matching, _line

# The batch's shape, n, m, p, the dtype, the clouds with weights, and those with gradients.
CASES = [
    ((), 1, 1, 2, torch.float32, "", "a"),
    ((), 30, 30, 2.5, torch.float32, "", "ab"),
    ((), 600, 600, 2, torch.float64, "", "b"),
    ((), 600, 170, 1, torch.float64, "a", ""),
    ((2,), 40, 40, 2, torch.float32, "", "a"),
    ((3,), 50, 70, 2, torch.float32, "", "ab"),
    ((2,), 520, 40, 1.7, torch.float64, "ab", "ab"),
]


def problem(batch, n, m, p, dtype, weighted, gradients):
    """Rows with ties, and weights that differ between the pairs and hold zeros."""
    rows = [torch.randn(*batch, 2, count, dtype=dtype).round(decimals=2) for count in (n, m)]
    masses = [(torch.rand(*batch, count).double() - 0.2).relu() for count in (n, m)]
    weights = [
        own / own.sum(-1, keepdim=True) if side in weighted else None for side, own in zip("ab", masses, strict=True)
    ]
    return *rows, Matching(p, *weights), "a" in gradients, "b" in gradients


def interpret(solve):
    for case in CASES:
        a, b, matching, *needed = problem(*case)
        results = []
        for solver in (solve, _line.cpu_kernels().solve_in_place):
            costs = solver(*(slopes := [a.clone(), b.clone()]), matching, *needed)
            results.append([costs, *(own * own.shape[-1] for own, need in zip(slopes, needed, strict=True) if need)])
        torch.testing.assert_close(*results, **dict.fromkeys(("rtol", "atol"), 1e-4 if a.itemsize == 4 else 1e-8))


def compile_all(solve):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    built = []

    def in_place_of_a_launch(kernel, *args, grid, warmup, **options):
        given = list(zip(kernel.params, args, strict=True))
        constants = {one.name: value for one, value in given if one.is_constexpr or value is None}
        types = {one.name: "constexpr" if one.name in constants else mangle_type(value) for one, value in given}
        for capability, most_shared in ((80, 163 * 1024), (90, 227 * 1024)):
            source = triton.compiler.ASTSource(kernel, types, constants)
            built.append(triton.compile(source, GPUTarget("cuda", capability, 32), options))
            assert built[-1].asm["cubin"] and built[-1].metadata.shared <= most_shared

    JITFunction.run = in_place_of_a_launch
    for case in (CASES[4], CASES[6]):
        solve(*problem(*case))
    assert len(built) == 6


@pytest.mark.skipif(
    not find_spec("triton") or torch.__version__ < "2.11", reason="it needs torch 2.11's Triton, or later"
)
@pytest.mark.parametrize("mode", ["interpret", "compile_all"])
def test_the_kernels(mode, tmp_path):
    variables = {"TRITON_INTERPRET": str(int(mode == "interpret")), "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, __file__, mode], env=os.environ | variables, check=True)


if __name__ == "__main__":
    from sw_lightning.transport import _cuda

    torch.manual_seed(0)
    torch.cuda.device, _cuda._SHORTEST_BLOCK = nullcontext, 32  # the interpreter sorts slowly
    globals()[sys.argv[1]](_cuda.solve_in_place)
