"""Time each job beside the plain transformers route, from a cold feature cache, and print the ratios."""

import os
import resource
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
import typer

import hime_core as hime
from benchmarks import llama_cpp
from benchmarks.plain_route import PlainRoute
from hime_core.analysis.capture import capture
from hime_core.common import defaults
from hime_core.data.pairs import PairBuilder
from hime_core.engine.asking import shared_length
from hime_core.engine.forcing import prefill, teacher_force
from hime_core.engine.inputs import prompts_for
from hime_core.engine.values import Decoding
from hime_core.evaluation.runner import read_answers
from hime_core.judging.memory import Remembering
from hime_core.methods import METHODS
from hime_core.objects.vocabulary import coco_vocabulary
from hime_core.workflows.compare import PhotoCache

JOBS = ["fit", "compare", "evaluate"]
QUICK = [name for name, method in METHODS.items() if not method.is_slow]


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work(*arguments, **options)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def row(job: str, plain: float, ours: float, theirs: list[str] | None = None, texts: list[str] | None = None) -> None:
    same = f"{sum(a == b for a, b in zip(theirs, texts, strict=False))} of {len(theirs)}" if theirs and texts else ""
    print(f"| {job} | {plain:.3f} | {ours:.3f} | {plain / ours:.2f} | {same} |", flush=True)


def time_fit(vlm: hime.VLM, plain: PlainRoute, paired: list[hime.Sample]) -> None:
    slow, fast = timed(plain.fit, paired)[0], timed(hime.fit, vlm, paired, methods=QUICK)[0]
    row(f"fit `hime`, a pair (of {len(paired)})", slow / len(paired), fast / len(paired))
    batch = paired[:16]
    queries = vlm.encode_all(prompts_for(batch, defaults.PROMPT))
    sides = [s.truthful or "" for s in batch], [s.hallucinated or "" for s in batch]

    @torch.no_grad()
    def bare() -> None:
        with vlm.editing():
            prefix = prefill(vlm, queries)
            for texts in sides:
                teacher_force(vlm, prefix, texts)

    forward, captured = (
        min(timed(work)[0] for _ in range(2)) for work in (bare, partial(capture, vlm, queries, *sides))
    )
    row("capture beside a bare forward pass, a pair", forward / len(batch), captured / len(batch))


def time_steps(vlm: hime.VLM, profile: hime.Profile, photo: Path) -> None:
    linears = [m for m in (*vlm.decoder.modules(), vlm.model.lm_head) if isinstance(m, torch.nn.Linear)]
    inputs = [torch.ones(2, 1, m.in_features, dtype=vlm.model.dtype, device=vlm.device) for m in linears]
    with vlm.editing(), torch.inference_mode():
        bare = median(timed(lambda: [m.forward(x) for m, x in zip(linears, inputs, strict=True)])[0] for _ in range(15))
    moments: list[float] = []
    vlm.generate(
        [vlm.encode(photo)] * 2, [None, profile.edit()], 48, on_text=lambda _: moments.append(time.perf_counter())
    )
    row("a step of both captions, beside its bare products", bare, median(b - a for a, b in pairwise(moments)))


def time_comparisons(
    vlm: hime.VLM, plain: PlainRoute, profile: hime.Profile, photos: list[Path], gguf: list[Path]
) -> None:
    edit = profile.edit()
    caches = {photo: PhotoCache() for photo in photos}

    def ours(photo: Path, edit: hime.Edit) -> list[str]:
        compared = hime.compare(vlm, photo, edit, Remembering({}), **plain.decoding._asdict(), cache=caches[photo])
        return [caption.text for caption in compared.captions]

    plain.apply(edit)
    slow, theirs = timed(lambda: [text for photo in photos for text in plain.both(photo)])
    fast, texts = timed(lambda: [text for photo in photos for text in ours(photo, edit)])
    row("first comparison of a photo", slow / len(photos), fast / len(photos), theirs, texts)
    for model in gguf[1:]:
        with llama_cpp.serving(model, gguf[0], plain.decoding) as caption:
            slow, peers = timed(lambda: [caption(photo) for photo in photos])
        row(f"the same, beside llama.cpp with {model.name}", slow / len(photos), fast / len(photos))
        for side, name in enumerate(["original", "edited"]):
            alike = [shared_length([a.split(), b.split()]) for a, b in zip(peers, theirs[side::2], strict=True)]
            print(f"| its opening words that the {name} model shares | | | | {alike} |")
    moves = {
        "slider: half the k": profile.edit(k=max(1, edit.setting.k // 2)),
        "slider: another method": profile.edit("nullu", paper=True),
    }
    for job, moved in moves.items():
        editing = timed(plain.apply, moved)[0]
        slow, theirs = timed(lambda: [plain.caption(plain.edited, photo) for photo in photos])
        fast, texts = timed(lambda moved: [ours(photo, moved)[1] for photo in photos], moved)
        row(job, editing + slow / len(photos), fast / len(photos), theirs, texts)


def time_evaluation(
    vlm: hime.VLM, plain: PlainRoute, profile: hime.Profile, samples: list[hime.Sample], plain_photos: int, out: Path
) -> None:
    edit, (_, tokens, beams) = profile.edit(), plain.decoding
    run = partial(
        hime.evaluate, vlm, profile, hime.Chair(samples, any_noun=False), out, max_new_tokens=tokens, num_beams=beams
    )
    plain.apply(edit)
    slow, theirs = timed(lambda: [text for sample in samples[:plain_photos] for text in plain.both(sample.image)])
    fast, arms = timed(run, [edit])[0], read_answers(out).values()
    texts = [arm[sample.image_id] for sample in samples for arm in arms]
    row(f"evaluate both arms, a photo (of {len(samples)})", slow / plain_photos, fast / len(samples), theirs, texts)
    first, *others = (profile.edit(strength=edit.setting.strength * share) for share in (0.9, 0.8, 0.7, 0.6))
    alone, together = timed(run, [first])[0], timed(run, others)[0]
    row("add one setting to a finished run, a photo", slow / plain_photos / 2, alone / len(samples))
    further = (together - alone) / (len(others) - 1)
    row("each further setting in one call, a photo", slow / plain_photos / 2, further / len(samples))


def main(
    data: Path,
    model: str = defaults.MODEL,
    job: list[str] = JOBS,
    photos: int = 96,
    pairs: int = 16,
    plain_photos: int = 3,
    tokens: int = defaults.NEW_TOKENS,
    beams: int = 1,
    tiled: bool = False,
    gguf: list[Path] | None = None,
) -> None:
    """DATA is a labelled dataset that no shipped profile was fitted on. Each job gets photos of its own.

    For llama.cpp, give --gguf for the vision tower, and again for each file of the edited model.
    """
    scratch = tempfile.TemporaryDirectory()
    os.environ["HIME_CACHE"] = scratch.name
    vlm, samples = hime.load(model, tiled=tiled), hime.read_dataset(data)
    plain = PlainRoute(vlm, Decoding(defaults.PROMPT, tokens, beams))
    builder = PairBuilder(samples, coco_vocabulary(), len, seed=0)
    paired = [replace(s, **pair._asdict()) for s in samples[photos + plain_photos :] if (pair := builder.swap(s))]
    profile = hime.fit(vlm, paired[-1:] * 8, methods=QUICK)  # also pays for the process's first calls
    vlm.caption(paired[-1].image)
    plain.caption(plain.original, paired[-1].image)
    if vlm.checkpoint.revision and not tiled:
        profile = hime.shipped_profile(vlm.identity)
    print(f"{model}, {vlm.precision}, {vlm.device}\n\n| job | plain, s | ours, s | ratio | same captions |")
    print("|---|---|---|---|---|")
    if "fit" in job:
        time_fit(vlm, plain, paired[:pairs])
    if "compare" in job:
        time_comparisons(
            vlm, plain, profile, [sample.image for sample in samples[photos : photos + plain_photos]], gguf or []
        )
        time_steps(vlm, profile, samples[photos].image)
    if "evaluate" in job:
        time_evaluation(vlm, plain, profile, samples[:photos], plain_photos, Path(scratch.name) / "run")
    on_cpu = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"\nPeak memory, with the plain route's copy: {(torch.cuda.max_memory_allocated() or on_cpu) / 1e9:.1f} GB")


if __name__ == "__main__":
    typer.run(main)
