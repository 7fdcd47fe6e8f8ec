"""Time each job beside the plain transformers route, from a cold feature cache, and print the ratios."""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer
from plain_route import PlainRoute

import hime_core as hime
from hime_core import defaults
from hime_core.comparison import CaptionMemo
from hime_core.data.pairs import PairBuilder
from hime_core.evaluation.runner import read_answers
from hime_core.objects.vocabulary import coco_vocabulary


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def row(job: str, plain: float, ours: float, agreement: str = "") -> None:
    print(f"| {job} | {plain:.2f} | {ours:.2f} | {plain / ours:.1f} | {agreement} |", flush=True)


def main(data: Path, model: str = defaults.MODEL, pairs: int = 8, photos: int = 48, plain_photos: int = 3) -> None:
    """DATA is a labelled dataset that the model's shipped profile was not fitted on."""
    scratch = tempfile.TemporaryDirectory()
    os.environ["HIME_CACHE"] = scratch.name
    vlm, samples = hime.load(model), hime.read_dataset(data)
    plain, profile = PlainRoute(vlm), hime.shipped_profile(vlm.identity)
    edit, moved = profile.edit(), profile.edit(k=profile.setting().k // 2)
    vlm.caption(samples[-1].image, max_new_tokens=2)  # the first call of a process pays for setting up
    plain.apply(edit)
    print(f"{model}, {vlm.precision}, {vlm.device}\n\n| job | plain, s | ours, s | ratio | same captions |")
    print("|---|---|---|---|---|")

    def both(photo: Path) -> list[str]:
        return [plain.caption(arm, photo) for arm in (plain.original, plain.edited)]

    photo = samples[-2].image
    memo = CaptionMemo(photo, defaults.PROMPT, defaults.NEW_TOKENS, 1)
    (slow, theirs), (fast, ours) = timed(lambda: both(photo)), timed(lambda: memo.captions(vlm, [None, edit]))
    row("first comparison of a photo", slow, fast, str(theirs == ours))

    subset, out = samples[:photos], Path(scratch.name) / "run"
    slow, theirs = timed(lambda: {sample.image_id: both(sample.image) for sample in subset[:plain_photos]})
    fast, _ = timed(lambda: hime.evaluate(vlm, profile, hime.Chair(subset), out, [edit]))
    same = all(texts == [arm[key] for arm in read_answers(out).values()] for key, texts in theirs.items())
    row(f"evaluate both arms, a photo (of {photos})", slow / plain_photos, fast / photos, str(same))
    fast, _ = timed(lambda: hime.evaluate(vlm, profile, hime.Chair(subset), out, [moved]))
    row("evaluate a further setting, a photo", slow / plain_photos / 2, fast / photos)

    slow = timed(lambda: plain.apply(moved))[0]
    captioning, text = timed(lambda: plain.caption(plain.edited, photo))
    fast, ours = timed(lambda: memo.captions(vlm, [None, moved]))
    row("slider move to a new caption", slow + captioning, fast, str(text == ours[1]))

    builder = PairBuilder(samples, coco_vocabulary(), len, seed=0)
    paired = [replace(s, **pair._asdict()) for s in samples[photos:-2] if (pair := builder.swap(s))][:pairs]
    slow, fast = timed(lambda: plain.fit(paired))[0], timed(lambda: hime.fit(vlm, paired, with_grounded=False))[0]
    row(f"fit hime, a pair (of {len(paired)})", slow / len(paired), fast / len(paired))


if __name__ == "__main__":
    typer.run(main)
