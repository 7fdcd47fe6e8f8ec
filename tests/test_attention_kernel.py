"""The Triton kernel against the torch path: on a GPU if there is one, else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")


def compare_with_torch():
    from hime_core.editing.attention_kernel import reduce_attention
    from hime_core.editing.attention_maps import attend_and_reduce

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    for heads, kv_heads, tokens, length, size in [(4, 2, 37, 37, 12), (2, 2, 5, 70, 32)]:
        query = 2 * torch.randn(2, heads, tokens, size, device=device)
        key = torch.randn(2, kv_heads, length, size, device=device)
        keys = torch.arange(length, device=device) >= torch.tensor([[0], [3]], device=device)  # left padding
        allowed = torch.ones(tokens, length, dtype=torch.bool, device=device).tril(length - tokens) & keys[:, None]
        real = keys[:, -tokens:, None] & keys[:, None]
        counts, columns = reduce_attention(query, key, allowed, real, size**-0.5)
        _, expected = attend_and_reduce(query, key, key, allowed, real, size**-0.5)
        assert torch.equal(counts.sum(1), real.sum((1, 2)))
        assert (counts - expected[0]).abs().sum() <= 2  # an entry may fall across a bin's edge
        torch.testing.assert_close(columns, expected[1], atol=1e-4, rtol=1e-4)


def test_the_kernel_equals_the_torch_path():
    interpreted = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}  # read when triton is imported
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], env=os.environ | interpreted | paths, check=True)


def test_the_kernel_compiles_for_an_h100(tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from hime_core.editing import attention_kernel as kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"SIZE": 128, "WIDTH": 128, "BLOCK": kernel.BLOCK, "BINS": kernel.BINS, "SLOTS": kernel.SLOTS}
    types = "*bf16 *bf16 *i8 *i8 *fp32 *i32 *fp32 i32 i32 i32 i32 fp32".split() + ["constexpr"] * len(constants)
    signature = dict(zip(kernel.reduce_kernel.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(kernel.reduce_kernel, signature, constants)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


if __name__ == "__main__":
    compare_with_torch()
