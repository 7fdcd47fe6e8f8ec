"""Time the marks on both captions of a photo, beside the detector and beside plain transformers."""

from pathlib import Path
from statistics import mean

import typer

import hime_core as hime
from benchmarks.plain_route import PlainRoute
from benchmarks.speed import timed
from hime_core.common import defaults
from hime_core.engine.values import Decoding
from hime_core.judging import signals
from hime_core.judging.checker import load_detector
from hime_core.judging.verdicts import deciding_claims, mark
from hime_core.objects.vocabulary import coco_vocabulary


def main(data: Path, model: str = defaults.MODEL, photos: int = 12, tokens: list[int] = [64, 256]) -> None:  # noqa: B006
    """The vision tower has already seen each photo, as it has once the captions are written.

    The time for plain transformers is that of one question, multiplied by the number of objects.
    """
    vlm, detector = hime.load(model), load_detector(defaults.DETECTOR)
    plain, edit = PlainRoute(vlm, Decoding(max_new_tokens=1)), hime.shipped_profile(vlm.identity).edit()
    images = [sample.image for sample in hime.read_dataset(data)[-photos - 1 :]]
    print(f"{model}, {vlm.precision}, {vlm.device}; seconds a photo\n")
    print("| tokens | objects | ours | without the detector | the detector, COCO's 80 only | plain transformers |")
    print("|---|---|---|---|---|---|")
    plain.caption(plain.original, images[0])
    a_question = mean(timed(plain.caption, plain.original, image)[0] for image in images[1:3])

    def by_detector(image: Path, texts: list[str]) -> None:
        """Both looks, and a question to the model about each object that they deny."""
        named = {mention.object for text in texts for mention in coco_vocabulary().find(text)}
        denied = named & detector.detect(image).objects("hallucinated")
        for claim in {c.object: c for c in deciding_claims(texts) if c.object in denied}.values():
            vlm.caption(image, signals.prompt(claim), max_new_tokens=1)

    for limit in tokens:
        rows = []
        captions = [vlm.caption(images, edit=used, max_new_tokens=limit) for used in (None, edit)]
        for image, *texts in zip(images, *captions, strict=True):
            ours = [timed(mark, image, texts, hime.Checker(vlm, None, voice))[0] for voice in (detector, None)]
            claims = len(deciding_claims(texts))
            rows.append([claims, *ours, timed(by_detector, image, texts)[0], claims * a_question])
        means = [mean(column) for column in zip(*rows[1:], strict=True)]  # the first photo pays for the first calls
        print(f"| {limit} | {means[0]:.1f} | {' | '.join(f'{seconds:.2f}' for seconds in means[1:])} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
