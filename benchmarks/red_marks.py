"""How right the detector's marks are, against human labels, on the original captions of a CHAIR run."""

from collections import Counter
from pathlib import Path

import typer
from scipy.stats import binomtest

import hime_core as hime
from hime_core.common import defaults
from hime_core.common.progress import Bar
from hime_core.common.records import read_records
from hime_core.engine.arms import ORIGINAL
from hime_core.evaluation.manifest import Manifest
from hime_core.evaluation.runner import read_answers
from hime_core.judging.opinions import with_second_opinions
from hime_core.objects.vocabulary import coco_vocabulary


def share(name: str, hits: int, total: int) -> None:
    estimate = "none to count"
    if total:
        low, high = binomtest(hits, total).proportion_ci(method="wilson")
        estimate = f"{hits / total:.2f} [{low:.2f}, {high:.2f}]"
    print(f"| {name} | {hits} of {total} | {estimate} |")


def main(data: Path, run: Path, detector: str = defaults.DETECTOR) -> None:
    """Each object counts once a photo. Photos whose `coco_split` is train2017 trained DETR, and are left out."""
    finder, captions = hime.Detector(detector), read_answers(run)[ORIGINAL.name]
    vlm = hime.load(Manifest.load(run).model.name)
    lines = zip(hime.read_dataset(data), read_records(data), strict=True)
    samples = [sample for sample, record in lines if record.value.get("coco_split") != "train2017"]
    marks: Counter[tuple[str, bool]] = Counter()
    for sample in Bar(samples, desc="Detecting"):
        if named := {mention.object for mention in coco_vocabulary().find(captions[sample.image_id])}:
            found = with_second_opinions(finder.detect(sample.image), vlm, sample.image, [captions[sample.image_id]])
            marks.update((found.verdict(name), name in (sample.objects or ())) for name in named)
    absent = sum(count for (_, there), count in marks.items() if not there)
    print(f"{len(samples)} photos\n\n| measure | count | share [95% interval] |\n|---|---|---|")
    share(
        "red marks that are right",
        marks["hallucinated", False],
        marks["hallucinated", False] + marks["hallucinated", True],
    )
    share("absent objects marked red", marks["hallucinated", False], absent)
    share("absent objects marked unsure", marks["unsure", False], absent)
    share("green marks that are right", marks["present", True], marks["present", True] + marks["present", False])
    share("all marks that are unsure", marks["unsure", True] + marks["unsure", False], marks.total())


if __name__ == "__main__":
    typer.run(main)
