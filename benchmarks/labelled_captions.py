"""Captions whose claims have labels, for fitting and measuring the marks. docs/results.md says where they come from."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hime_core.common.records import read_records
from hime_core.judging.verdicts import deciding_claims
from hime_core.objects.claims import Claim, find_claims
from hime_core.objects.lexicon import visible_noun
from hime_core.objects.vocabulary import coco_vocabulary

LABELS = Path(__file__).with_name("labels")


@dataclass(frozen=True)
class Labelled:
    photo: Path
    text: str
    truths: dict[str, bool | None] = field(default_factory=dict)  # by the noun as written; None where it is unclear
    coco_objects: frozenset[str] | None = None  # only where DETR was not trained on the photo

    def claims(self) -> list[Claim]:
        """The labelled claims that decide the text's marks."""
        return [claim for claim in deciding_claims([self.text]) if self.noun_for(claim)]

    def noun_for(self, claim: Claim) -> str | None:
        """The labelled noun that is this claim's: the same words, or else the same head."""
        same_head = (noun for noun in self.truths if same_thing(noun, claim))
        return claim.noun if claim.noun in self.truths else next(same_head, None)

    def truth(self, claim: Claim) -> bool | None:
        return self.truths.get(self.noun_for(claim) or "")


def same_thing(noun: str, claim: Claim) -> bool:
    heads = {visible_noun(head) or head for head in (noun.split()[-1], claim.noun.split()[-1])}
    return len(heads) == 1


def coco_photos(data: Path, split: str) -> dict[Any, Labelled]:
    """By image id, each still without a text."""
    rows = [record.value for record in read_records(data / "coco" / f"{split}.jsonl")]
    return {
        row["image_id"]: Labelled(
            data / "coco" / row["image"], "", {}, frozenset(row["objects"]) if row["coco_split"] == "val2017" else None
        )
        for row in rows
    }


def own_captions(data: Path, model: str, split: str) -> list[Labelled]:
    """A model's 256-token captions of `calibrate`, `tune` or `audit`, with their model-made labels."""
    coco = {} if split == "audit" else {each.photo: each.coco_objects for each in coco_photos(data, split).values()}
    kinds = {"unclear": None, "absent": False, "present": True}
    return [
        Labelled(
            data / row["image"],
            row["text"],
            {noun: truth for kind, truth in kinds.items() for noun in row[kind]},
            coco.get(data / row["image"]),
        )
        for row in (record.value for record in read_records(LABELS / f"{Path(model).name}-{split}.jsonl"))
    ]


def sugarcrepe(data: Path, split: str) -> Iterator[tuple[Labelled, Labelled]]:
    """Each true caption with its twin, in which only the objects that the true one lacks have a label."""
    photos = coco_photos(data, split)
    for record in read_records(data / "coco" / "any_noun" / "sugarcrepe.jsonl"):
        if record.value["split"] == split:
            of, texts = photos[record.value["image_id"]], (record.value["caption"], record.value["negative_caption"])
            true, twin = map(find_claims, texts)
            invented = [claim for claim in twin if claim.object not in {each.object for each in true}]
            yield (
                Labelled(of.photo, texts[0], {claim.noun: True for claim in true}, of.coco_objects),
                Labelled(of.photo, texts[1], {claim.noun: False for claim in invented}, of.coco_objects),
            )


def is_coco(claim: Claim) -> bool:
    return claim.object in coco_vocabulary().categories
