"""Every kernel compiles, with no GPU, and takes the arguments that structs.py declares."""

import ctypes
import re
from itertools import product

import pytest

from titan_mxfp8.backends import compiler, structs
from titan_mxfp8.resources import folder

FLOATS, BOOLS = ["bf16", "float"], ["false", "true"]
# Each kind and layout, with the fewest registers and the most.
FORMS = [
    "Form<Silu, STRIPED, false, false, false>",
    "Form<Silu, INTERLEAVED, true, true, false>",
    "Form<Gelu, STRIPED, true, false, true>",
    "Form<GeluTanh, UNGATED, false, false, false>",
    "Form<Relu2, UNGATED, true, true, true>",
]


def instances(name, *choices):
    return [f"{name}<{', '.join(chosen)}>" for chosen in product(*choices)]


def common(tie):
    return [
        *instances("cast_rows", [*FLOATS, "e4m3"], tie),
        *instances("cast_columns", FLOATS),
        *instances("cast_weight", [*FLOATS, "e4m3"], tie, BOOLS),
        *instances("route", ["int", "i64"], BOOLS),
        *instances("cast_shards", FLOATS),
        *instances("destinations", ["int", "i64"]),
        *instances("write_choices", ["int", "i64"]),
        *instances("activate", FORMS, tie),
        *instances("activate_backward", FORMS, tie),
        *instances("combine", FLOATS, BOOLS),
        *instances("output_bias_grads", [*FLOATS, "e4m3"]),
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
PEERS = ["fetch_rows", *instances("fetch_sums", FLOATS)]
KERNELS = {
    "sm_90a": [*common(BOOLS), "transpose", "hold<true, false>", *PEERS, *GEMMS, *BLOCKED],
    "sm_100": [*common(["false"]), *BLOCKED],
    "sm_103": [*common(["false"]), *BLOCKED],
}


@pytest.mark.parametrize(
    ("arch", "kernel"), [(arch, kernel) for arch in KERNELS for kernel in KERNELS[arch]]
)
def test_compiles_without_spills_or_serialized_wgmma(arch, kernel):
    *_, log = compiler.compile_kernel(kernel, arch)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", log)) == {"0"}, log
    assert not re.search(r"C75\d\d|warning", log), log


def test_no_kernel_is_left_out():
    listed = {kernel.partition("<")[0] for kernels in KERNELS.values() for kernel in kernels}
    assert listed == {path.stem for path in folder("kernels").glob("*.cu")}


def assertions(struct, name):
    """That the C++ type `name` has the fields of `struct`, and so on down."""
    yield f"static_assert(sizeof({name}) == {ctypes.sizeof(struct)});"
    for field, kind in struct._fields_:
        own, declared = getattr(struct, field), f"decltype({name}::{field})"
        yield f"static_assert(__INTADDR__(&(({name}*)0)->{field}) == {own.offset});"
        yield f"static_assert(sizeof({declared}) == {own.size});"
        while issubclass(kind, ctypes.Array):
            kind, declared = kind._type_, f"Element<{declared}>"
        if issubclass(kind, ctypes.Structure):
            yield f"static_assert(same<{declared}, {kind.__name__}>);"
            yield from assertions(kind, kind.__name__)
        else:
            yield f"static_assert(kind<{declared}> == '{SCALARS.get(kind, 'i')}');"


SCALARS = {ctypes.c_void_p: "p", ctypes.c_float: "f"}
TRAITS = """
using In = void; using Out = void; using Id = void;
template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr char kind = same<T, float> ? 'f' : 'i';
template <class T> constexpr char kind<T*> = 'p';
template <class T, int N> __device__ T element_of(T (*)[N]);
template <class T> using Element = decltype(element_of((T*)0));
"""


def check_arguments(monkeypatch, kernel, struct):
    """Compiles the kernel's parameters as a struct. The driver copies each on its own."""
    name, sources = kernel.partition("<")[0], compiler._sources(kernel)
    source = sources[f"{name}.cu"].decode()
    (parameters,) = re.findall(rf"\b{name}\(([^)]*)\) {{", source)
    fields = re.sub(r"const __grid_constant__|__restrict__", "", parameters).replace(",", ";")
    checks = [c for c in assertions(struct, "Arguments") if "sizeof(Arguments)" not in c]
    names = re.findall(r"(\w+);", f"{fields};")
    assert names == [field for field, _ in struct._fields_]
    source += "\n".join(
        ["namespace check {", TRAITS, f"struct Arguments {{{fields};}};", *checks, "}"]
    )
    monkeypatch.setattr(compiler, "_sources", lambda _: sources | {f"{name}.cu": source.encode()})
    compiler.compile_kernel(kernel, "sm_90a")


ONE_OF_EACH = {kernel.partition("<")[0]: kernel for kernel in KERNELS["sm_90a"]}


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_arguments_are_laid_out_as_in_cuda(monkeypatch, name):
    check_arguments(monkeypatch, ONE_OF_EACH[name], getattr(structs, name))


@pytest.mark.parametrize("wrong", [structs.Int64, structs.Float])
def test_a_wrong_layout_is_noticed(monkeypatch, wrong):
    @structs.struct
    class check_offsets:
        groups: structs.Groups
        length: wrong

    with pytest.raises(RuntimeError, match="static assertion failed"):
        check_arguments(monkeypatch, "check_offsets", check_offsets)


@pytest.mark.parametrize(
    ("capability", "known", "arch"),
    [
        ((9, 0), [90], "sm_90a"),
        ((10, 3), [100, 103], "sm_103"),
        ((10, 3), [100, 101, 120], "sm_100"),
    ],
)
def test_a_gpu_that_nvrtc_does_not_know_gets_its_family_s_code(
    monkeypatch, capability, known, arch
):
    monkeypatch.setattr(compiler.nvrtc, "nvrtcGetSupportedArchs", lambda: (0, known))
    assert compiler.architecture(*capability) == arch
    with pytest.raises(RuntimeError, match=r"cannot compile for compute capability 11\.0"):
        compiler.architecture(11, 0)


def test_an_empty_log_leaves_python_s_own_bytes_alone(monkeypatch):
    monkeypatch.setattr(compiler, "OPTIONS", ("--std=c++20",))
    assert compiler.compile_kernel("check_offsets", "sm_90a")[2].strip("\0") == ""
    assert bytes([32])[0] == 32
