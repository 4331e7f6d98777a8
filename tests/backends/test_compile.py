"""Every kernel compiles, with no GPU."""

import re
from itertools import product

import pytest

from titan_mxfp8.backends import compiler
from titan_mxfp8.resources import folder

FLOATS, BOOLS = ["bf16", "float"], ["false", "true"]


def instances(name, *choices):
    return [f"{name}<{', '.join(chosen)}>" for chosen in product(*choices)]


def common(tie):
    return [
        *instances("cast_rows", [*FLOATS, "e4m3"], tie),
        *instances("cast_columns", FLOATS),
        *instances("cast_weight", [*FLOATS, "e4m3"], tie, BOOLS),
        *instances("route", ["int", "i64"], BOOLS),
        *instances("swiglu", BOOLS, BOOLS, tie),
        *instances("swiglu_backward", BOOLS, BOOLS, tie),
        *instances("combine", FLOATS),
        *instances("dequantize", FLOATS),
        "check_offsets",
        "group_sum",
        "sum_scores",
    ]


GEMMS = [
    *instances("grouped_gemm", ["ROWS", "GRAD", "FLIPPED_GRAD"], BOOLS, FLOATS),
    *instances("grouped_gemm", ["SCATTER"], ["false"], FLOATS),
]
BLOCKED = [*instances("blocked_scales", BOOLS), "blocked_transpose", "clear_tail"]
KERNELS = {
    "sm_90a": [*common(BOOLS), "transpose", *GEMMS, *BLOCKED],
    "sm_100a": [*common(["false"]), *BLOCKED],
    "sm_103a": [*common(["false"]), *BLOCKED],
}


@pytest.mark.parametrize(
    ("arch", "kernel"), [(arch, kernel) for arch in KERNELS for kernel in KERNELS[arch]]
)
def test_compiles_without_spills_or_serialized_wgmma(arch, kernel):
    _, log = compiler.compile_kernel(kernel, arch)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", log)) == {"0"}, log
    assert not re.search(r"C75\d\d|warning", log), log


def test_no_kernel_is_left_out():
    listed = {kernel.partition("<")[0] for kernels in KERNELS.values() for kernel in kernels}
    assert listed == {path.stem for path in folder("kernels").glob("*.cu")}
