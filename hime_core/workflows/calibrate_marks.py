"""Calibrating a model's marks: how likely an object is to be there, given the model's answer when it is asked."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from hime_core.common import distributed
from hime_core.common.errors import HimeError, log
from hime_core.common.journal import Journal
from hime_core.common.keys import work_key
from hime_core.common.progress import batches
from hime_core.data.datasets import Sample
from hime_core.editing.provenance import MarkCalibration
from hime_core.engine.asking import Interview
from hime_core.engine.vlm import VLM
from hime_core.judging import signals
from hime_core.judging.detector import Detector
from hime_core.judging.logistic import fit_logistic
from hime_core.judging.verdicts import deciding_claims
from hime_core.objects.vocabulary import Vocabulary
from hime_core.workflows.labelling import with_labels

FEWEST_OF_A_KIND = 10  # true objects, and invented ones
_PHOTOS = 100
_PHOTOS_A_SAVE = 8


def calibrate_marks(
    vlm: VLM,
    samples: Sequence[Sample],
    captions: Mapping[str, str],
    work: Path,
    vocabulary: Vocabulary,
    detector: Callable[[], Detector] | None,
) -> MarkCalibration | None:
    """Ask about the labelled objects of the model's own captions, keeping finished steps in `work`.

    Returns None without labels or a detector to make them, if too few objects are invented or true, or if the answers
    do not tell the two apart.
    """
    try:
        samples = with_labels(samples[:_PHOTOS], detector, work) if detector else samples[:_PHOTOS]
    except HimeError as error:  # the edit needs no detector
        log.warning("Photos without labels cannot calibrate the marks: %s", error)
    samples = [sample for sample in samples[:_PHOTOS] if sample.objects is not None]
    journal = Journal(work / f"asked-{work_key(model=vlm)}.jsonl")
    claims = {s.image_id: deciding_claims([captions[s.image_id]], vocabulary) for s in samples}
    claims = {key: [claim for claim in own if claim.object in vocabulary.categories] for key, own in claims.items()}
    keys = {s.image_id: work_key(photo=s.image, prompts=list(map(signals.prompt, claims[s.image_id]))) for s in samples}

    def ask(sample: Sample) -> dict:
        interview = Interview(vlm, sample.image, persist=not sample.private)
        return {"key": keys[sample.image_id], "answers": signals.answers(interview, claims[sample.image_id])}

    known = {line["key"]: line["answers"] for line in journal.read()}
    todo = [sample for sample in samples if keys[sample.image_id] not in known]
    for batch in batches(todo, _PHOTOS_A_SAVE * distributed.world_size(), "Calibrating the marks"):
        journal.append(lines := distributed.gather([ask(sample) for sample in distributed.shard(batch)]))
        known |= {line["key"]: line["answers"] for line in lines}
    labelled = [
        (answer, claim.object in (sample.objects or ()))
        for sample in samples
        for claim, answer in zip(claims[sample.image_id], known[keys[sample.image_id]], strict=True)
        if claim.object not in sample.unsure
    ]
    return from_answers([answer for answer, _ in labelled], [truth for _, truth in labelled])


def from_answers(answers: Sequence[float], truths: Sequence[bool]) -> MarkCalibration | None:
    if min(truths.count(True), truths.count(False)) < FEWEST_OF_A_KIND:
        return None
    (slope,), intercept = fit_logistic(torch.tensor(answers)[:, None], torch.tensor(truths))
    fitted = MarkCalibration(slope=round(float(slope), 3), intercept=round(intercept, 3), claims=len(truths))
    return fitted if fitted.slope > 0 else None
