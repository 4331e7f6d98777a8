import pytest
import torch
from triton import compile as compile_kernel
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.oracle import error
from titan_mxfp8.backends import top_k
from titan_mxfp8.layer.router import softmax_top_k


@pytest.mark.parametrize("normalizes", [True, False])
@pytest.mark.parametrize(("T", "E", "K"), [(77, 3, 3), (1000, 33, 6), (130, 512, 10)])
def test_against_float64(device, T, E, K, normalizes):
    logits = torch.randn(T, E).mul(8).round().div(4).to(device)  # with many ties
    grad, exact = torch.randn(T, K, device=device), logits.double().requires_grad_()
    scores, ids = softmax_top_k(logits.requires_grad_(), K, normalizes, "auto")
    assert ids.tolist() == [sorted(range(E), key=lambda e: -row[e])[:K] for row in logits.tolist()]
    expected = exact.softmax(1).gather(1, ids)
    expected = expected / expected.sum(1, keepdim=True) if normalizes else expected
    scores.backward(grad), expected.backward(grad.double())
    assert error(scores, expected) < 1e-6 and error(logits.grad, exact.grad) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_nan_stays_in_its_token_whose_ids_are_still_experts(device, dtype):
    logits = torch.randn(5, 6, device=device, dtype=dtype)
    logits[1, 4], logits[2], logits[3, 1:] = torch.nan, -torch.inf, -torch.inf
    scores, ids = softmax_top_k(logits, 2, False, "auto")
    torch.testing.assert_close(scores, logits.softmax(1).topk(2).values, equal_nan=True)
    assert ids[1:4].tolist() == [[0, 1]] * 3
    assert softmax_top_k(logits[:0], 2, False, "auto")[1].shape == (0, 2)


@pytest.mark.parametrize(
    ("kernel", "pointers"),
    [
        (top_k._top_k, ["*fp32", "*i64", "*i32"]),
        (top_k._softmax_top_k, ["*bf16", "*bf16", "*i64"]),
        (top_k._softmax_top_k_grad, ["*bf16", "*bf16", "*i64", "*bf16"]),
    ],
    ids=["top_k", "forward", "backward"],
)
@pytest.mark.parametrize("architecture", [90, 100])
def test_the_kernels_compile(kernel, pointers, architecture):
    sizes = {"NORMALIZES": True, "SLOTS": 4, "E": 160, "K": 3, "ROWS": 8, "COLS": 256}
    sizes = {name: size for name, size in sizes.items() if name in kernel.arg_names}
    signature = dict.fromkeys(kernel.arg_names, "constexpr") | {"T": "i32"}
    source = ASTSource(
        kernel, signature | dict(zip(kernel.arg_names, pointers, strict=False)), sizes
    )
    assert compile_kernel(source, target=GPUTarget("cuda", architecture, 32)).asm["cubin"]
