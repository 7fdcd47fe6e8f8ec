"""Labelling photos with the detector, and saving them as a dataset."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from hime_core.common import distributed
from hime_core.common.files import write_text
from hime_core.common.journal import Journal
from hime_core.common.keys import work_key
from hime_core.common.progress import batches
from hime_core.common.text import encodable
from hime_core.data.datasets import Sample
from hime_core.data.photo_checks import check_photos
from hime_core.judging.detector import Detector

_LABELS_A_SAVE = 4


def with_labels(samples: Sequence[Sample], detector: Callable[[], Detector], work: Path | None = None) -> list[Sample]:
    """Give each photo without labels the detector's, with what it is unsure of set apart; kept in `work` if given."""
    if all(sample.objects is not None for sample in samples):
        return list(samples)
    finder = detector()
    journal = Journal(work / f"labels-{work_key(detector=finder)}.jsonl") if work else None
    known = {line["photo"]: line for line in journal.read()} if journal else {}
    marks = check_photos(sample.image for sample in samples).readable
    photos = [marks[s.image].digest if s.objects is None and s.image in marks else None for s in samples]
    todo = {photo: sample.image for photo, sample in zip(photos, samples, strict=True) if photo and photo not in known}
    for batch in batches(list(todo), _LABELS_A_SAVE * distributed.world_size(), "Labelling"):
        found = distributed.gather([(photo, finder.detect(todo[photo])) for photo in distributed.shard(batch)])
        lines = [
            {"photo": photo, **{v: sorted(seen.objects(v)) for v in ("present", "unsure")}} for photo, seen in found
        ]
        known |= dict(zip(batch, lines, strict=True))
        if journal:
            journal.append(lines)
    return [
        replace(
            sample,
            objects=frozenset(known[photo]["present"]),
            unsure=frozenset(known[photo]["unsure"]),
            labelled_by=finder.name,
        )
        if photo
        else replace(sample, objects=sample.objects or frozenset())  # an unreadable photo is left out later
        for photo, sample in zip(photos, samples, strict=True)
    ]


def write_dataset(samples: Sequence[Sample], path: Path) -> None:
    """Save labelled samples as our JSON Lines, with photos relative to the file."""
    lines = [
        {
            "image": Path(os.path.relpath(sample.image, path.parent)).as_posix(),
            "image_id": sample.image_id,
            "objects": sorted(sample.objects or ()),
            "unsure": sorted(sample.unsure),
            "labelled_by": sample.labelled_by,
            "captions": sample.captions,
            "truthful": sample.truthful,
            "hallucinated": sample.hallucinated,
        }
        for sample in samples
    ]
    # A byte of a file name that is not UTF-8 becomes a JSON escape, which reads back as that byte.
    write_text(path, encodable("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)))
