"""The disk cache of compiled kernels is safe. No GPU is needed."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from titan_mxfp8.backends import compiler
from titan_mxfp8.resources import folder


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
