"""Lets a worker of the real `spaces` package run where there is no GPU.

Python imports this at its start. In each forked worker it replaces the two steps that need the card: waking it, and
moving the packed weights onto it. Loading, packing, scheduling, forking and pickling are the package's own.
"""

import os
import sys
from pathlib import Path


def unpack_into_main_memory(callback):
    import torch
    from spaces.zero.torch import patching

    for pack in patching.tensor_packs:
        with Path(pack.path()).open("rb") as file:
            for like, size, padded in [*(entry for batch in pack.batches for entry in batch), *pack.big_tensors]:
                data = torch.frombuffer(bytearray(file.read(padded) or 1), dtype=torch.uint8)[:size]
                for fake in pack.fakes[like]:
                    fake.data = data.view(like.dtype).as_strided(like.shape, like.stride())


def use_the_processor():
    if steps := sys.modules.get("spaces.zero.torch"):
        steps.init, steps.move = lambda uuid: None, unpack_into_main_memory


os.register_at_fork(after_in_child=use_the_processor)
