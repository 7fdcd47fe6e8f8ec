"""The Triton kernel against the torch path: on a GPU if there is one, else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")


def compare_with_torch():
    from hime_core.engine import attention_maps
    from hime_core.engine.fast import attention_kernel

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    for heads, kv_heads, tokens, length, size, padding in [(4, 2, 77, 77, 12, 66), (2, 2, 5, 70, 128, 3)]:
        query = 2 * torch.randn(2, tokens, heads, size, device=device).transpose(1, 2)
        key, value = torch.randn(2, 2, kv_heads, length, size, device=device)
        keys = torch.arange(length, device=device) >= torch.tensor([[0], [padding]], device=device)
        allowed = torch.ones(tokens, length, dtype=torch.bool, device=device).tril(length - tokens) & keys[:, None]
        real = keys[:, -tokens:, None] & keys[:, None]
        (output, (counts, columns)), (expected, reduced) = (
            path.attend_and_reduce(query, key, value, allowed, real, size**-0.5)
            for path in (attention_kernel, attention_maps)
        )
        assert (counts - reduced[0]).abs().sum() <= 2  # an entry may fall across a bin's edge
        torch.testing.assert_close(columns, reduced[1], atol=1e-4, rtol=1e-4)
        rows = keys[:, None, -tokens:, None]
        torch.testing.assert_close(output * rows, expected * rows, atol=1e-4, rtol=1e-4)


def test_the_kernel_equals_the_torch_path():
    interpreted = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}  # read when triton is imported
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], env=os.environ | interpreted | paths, check=True)


@pytest.mark.parametrize(
    ("name", "pointers"),
    [("attend_kernel", "bf16 bf16 i8 i32 fp32 bf16 bf16"), ("reduce_kernel", "bf16 bf16 i8 fp32 i32 fp32")],
)
def test_the_kernels_compile_for_an_h100(name, pointers, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from hime_core.engine.fast import attention_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(attention_kernel, name)
    known = {"SIZE": 128, "WIDTH": 128, "BLOCK": 64, "BINS": attention_kernel.BINS, "SLOTS": attention_kernel.SLOTS}
    constants = {key: value for key, value in known.items() if key in kernel.arg_names}
    signature = dict.fromkeys(kernel.arg_names, "i32") | {"scale": "fp32"} | dict.fromkeys(constants, "constexpr")
    signature |= {key: f"*{dtype}" for key, dtype in zip(kernel.arg_names, pointers.split(), strict=False)}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


if __name__ == "__main__":
    compare_with_torch()
