"""Each decoder over a dataset, beside the same decoder on the plain engine with one photo at a time."""

from pathlib import Path

import typer

import hime_core as hime
from benchmarks.plain_route import load_plain
from benchmarks.speed import row, timed
from hime_core.common import defaults
from hime_core.engine.arms import Arm, answer
from hime_core.engine.values import PhotoPrompt

ARMS = ["dola", "opera", "vcd", "woodpecker", "lure", "halc"]


def captions(vlm: hime.VLM, arm: Arm, batches: list[list[PhotoPrompt]], tokens: int) -> list[str]:
    """From cold: no photo's features are cached."""
    vlm.encoder.forget()
    return [written.text for batch in batches for written in next(answer(vlm, batch, [arm], tokens, 1))]


def main(
    data: Path,
    model: str = defaults.MODEL,
    profile: Path | None = None,
    edit: list[str] = ARMS,
    photos: int = 32,
    plain_photos: int = 4,
    tokens: int = defaults.NEW_TOKENS,
) -> None:
    """The plain loop does the first of the same photos."""
    ours, plain = hime.load(model), load_plain(model)
    fitted = hime.Profile.load(profile) if profile else hime.shipped_profile(ours.identity)
    prompts = [PhotoPrompt(sample.image, defaults.PROMPT) for sample in hime.read_dataset(data, limit=photos)]
    for vlm in (ours, plain):  # a model's first call is slower
        vlm.caption(prompts[-1].image, max_new_tokens=2)
    print("| arm | plain, s a photo | ours, s a photo | ratio | same captions |\n|---|---|---|---|---|")
    for text in edit:
        (arm := fitted.arm(text)).prepare(ours)
        slow, theirs = timed(captions, plain, arm, [[asked] for asked in prompts[:plain_photos]], tokens)
        fast, texts = timed(captions, ours, arm, [prompts], tokens)
        row(text, slow / len(theirs), fast / len(texts), theirs, texts)


if __name__ == "__main__":
    typer.run(main)
