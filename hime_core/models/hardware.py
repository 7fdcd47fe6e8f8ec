"""Choosing the device, the dtype and how much to put in a batch."""

import ctypes
import os
import platform
import threading
from contextlib import AbstractContextManager
from typing import Any

import psutil
import torch

from hime_core.common.errors import HimeError

_MPS_LOCK = threading.RLock()


def lock_for(device: torch.device) -> AbstractContextManager[Any]:
    """A lock for one model. On Apple's GPU all models have the same one, since two threads there abort the process."""
    return _MPS_LOCK if device.type == "mps" else threading.RLock()


def cpu_has(feature: str) -> bool:
    """Such as avx2, avx512_bf16 or amx_tile."""
    return bool(torch.cpu.get_capabilities().get(feature))


def multiplies_halves(device: torch.device) -> bool:
    """Whether torch has a fast product of 16-bit weights with fp32 activations here."""
    return device.type == "cpu" and cpu_has("avx2") and torch.backends.quantized.engine in ("x86", "fbgemm")


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def fast_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the hardware computes in it. Emulated, it is slower than the dtype chosen here."""
    if name := os.environ.get("HIME_DTYPE"):
        if name not in ("float32", "bfloat16", "float16"):
            raise HimeError(f"HIME_DTYPE must be float32, bfloat16 or float16, not {name!r}.")
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "mps":
        return torch.bfloat16 if torch.backends.mps.is_macos_or_newer(14, 0) else torch.float16
    return torch.bfloat16 if cpu_has("avx512_bf16") else torch.float32


def return_freed_memory() -> None:
    """glibc keeps what a thread has freed, which for a model's activations adds up to hundreds of megabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    return int(psutil.virtual_memory().available)
