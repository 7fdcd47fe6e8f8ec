"""What an arm costs someone who captions one new photo at a time."""

import gc
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from hime_core.common import distributed
from hime_core.common.journal import Journal
from hime_core.common.keys import work_key
from hime_core.common.progress import Bar
from hime_core.engine.arms import ORIGINAL, Arm, answer
from hime_core.engine.values import PhotoPrompt
from hime_core.engine.vlm import VLM
from hime_core.methods.decoders.helpers import unload_helpers
from hime_core.models.hardware import return_freed_memory

_PAUSE_SECONDS = 0.02  # between two looks at the memory of the process


class Cost(NamedTuple):
    seconds: float  # a photo, the vision tower included
    gigabytes: float  # at the peak, the models included: of the GPU, or else of the process


def hardware(vlm: VLM) -> str:
    if vlm.device.type == "cuda":
        return torch.cuda.get_device_name(vlm.device)
    if vlm.device.type == "cpu":
        return f"an {torch.backends.cpu.get_cpu_capability()} CPU, with threads: {torch.get_num_threads()}"
    return str(vlm.device)


def costs(vlm: VLM, arms: Sequence[Arm], prompts: Sequence[PhotoPrompt], tokens: int, journal: Path) -> list[Cost]:
    """A run's own time would not do, since its arms share features and prompts. Only the first process measures."""
    prompts = [asked._replace(persist=False) for asked in prompts]
    keys = [work_key(model=vlm, arm=arm, prompts=prompts, tokens=tokens, hardware=hardware(vlm)) for arm in arms]
    known = {line["key"]: Cost(*line["cost"]) for line in Journal(journal).read()}

    def complete() -> list[Cost]:
        if todo := {key: arm for key, arm in zip(keys, arms, strict=True) if key not in known}:
            next(answer(vlm, prompts[:1], [ORIGINAL], 2, 1))  # a model's first call is slower
        for key, arm in Bar(todo.items(), desc="Timing"):
            known[key] = _measured(vlm, arm, prompts, tokens)
            Journal(journal).append([{"key": key, "arm": arm.name, "cost": known[key]}])
        return [known[key] for key in keys]

    return distributed.on_main(complete)


def _measured(vlm: VLM, arm: Arm, prompts: Sequence[PhotoPrompt], tokens: int) -> Cost:
    unload_helpers()
    vlm.encoder.forget()
    gc.collect()
    return_freed_memory()
    arm.prepare(vlm)
    with _peak_bytes(vlm.device) as peak:
        start = time.perf_counter()
        for asked in prompts:
            next(answer(vlm, [asked], [arm], tokens, 1))
        return Cost((time.perf_counter() - start) / len(prompts), peak() / 1e9)


@contextmanager
def _peak_bytes(device: torch.device) -> Iterator[Callable[[], int]]:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield lambda: torch.cuda.max_memory_allocated(device)
        return
    process, ended = psutil.Process(), threading.Event()
    peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not ended.wait(_PAUSE_SECONDS):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield lambda: peak
    finally:
        ended.set()
