"""Sharing work between the processes of `torchrun` or `accelerate launch`. In a lone process, nothing changes.

Every process runs the same code on the same data, takes its share of each slow loop, and gets all the results.
Only the first reads and writes a job's own files, so the machines need no common disk.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

_TIMEOUT = timedelta(hours=12)  # the others wait while one works through its share
_group: Any = None  # torch.distributed, inside `process_group`


@contextmanager
def process_group() -> Iterator[None]:
    """Work with the launcher's other processes, if there are any, inside this block."""
    global _group
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    import torch
    import torch.distributed

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    torch.distributed.init_process_group("gloo", timeout=_TIMEOUT)
    _group = torch.distributed
    try:
        yield
    finally:
        _group = None
        torch.distributed.destroy_process_group()


def world_size() -> int:
    return _group.get_world_size() if _group else 1


def rank() -> int:
    return _group.get_rank() if _group else 0


def is_main() -> bool:
    return rank() == 0


def shard[T](items: Sequence[T]) -> Sequence[T]:
    """This process's share: one stretch of `items`."""
    return items[rank() * len(items) // world_size() : (rank() + 1) * len(items) // world_size()]


def gather[T](share: list[T]) -> list[T]:
    """Every process's list, end to end, which undoes `shard`."""
    if not _group:
        return share
    shares: list[Any] = [None] * world_size()
    _group.all_gather_object(shares, share)
    return [item for part in shares for item in part]


def all_reduce(tensor: Any) -> None:
    """Replace `tensor` by its sum over the processes."""
    if _group:
        _group.all_reduce(total := tensor.cpu())
        tensor.copy_(total)


def on_main[T](work: Callable[[], T]) -> T:
    """Only the first process does `work`; all get its result."""
    return gather([work()] if is_main() else [])[0]
