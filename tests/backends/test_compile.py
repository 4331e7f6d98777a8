"""Every kernel compiles, with no GPU, and the disk cache is safe."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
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
        *instances("swiglu", BOOLS, tie),
        *instances("swiglu_backward", BOOLS, tie),
        *instances("combine", FLOATS),
        "group_sum",
    ]


GEMMS = instances("grouped_gemm", ["ROWS", "GATHER", "SCATTER", "WEIGHT_GRAD"], FLOATS)
BLOCKED = [*instances("blocked_scales", BOOLS), "blocked_transpose", "clear_tail"]
KERNELS = {
    "sm_90a": [*common(BOOLS), *instances("transpose", BOOLS), *GEMMS, *BLOCKED],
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


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TITAN_MXFP8_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def load():
    return compiler.cached_cubin("group_sum", "sm_90a")


def test_eight_at_once_leave_one_whole_file(cache, monkeypatch):
    with ThreadPoolExecutor(8) as pool:
        (cubin,) = set(pool.map(lambda _: load(), range(8)))
    assert len(list(cache.iterdir())) == 1
    monkeypatch.delattr(compiler, "compile_kernel")
    assert load() == cubin


@pytest.mark.parametrize("length", [0, 20, 1000])
def test_a_truncated_file_is_replaced(cache, length):
    cubin = load()
    (path,) = cache.iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:length])
    assert load() == cubin
    assert path.read_bytes() == whole


def test_a_changed_header_is_a_new_entry(cache, tmp_path, monkeypatch):
    sources = shutil.copytree(folder("kernels"), tmp_path / "kernels")
    monkeypatch.setattr(compiler, "folder", lambda name: sources)
    load()
    with (sources / "mx.cuh").open("a") as header:
        header.write("\n")
    load()
    assert len(list(cache.iterdir())) == 2


def test_a_folder_that_cannot_be_written_only_warns(cache, caplog):
    cache.write_text("a file where the folder should be")
    assert load().startswith(b"\x7fELF")
    assert "TITAN_MXFP8_CACHE" in caplog.text
