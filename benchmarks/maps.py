"""How often each kind of map has its peak in a box of the object, beside always pointing at the centre."""

import json
from collections import Counter, defaultdict
from itertools import product
from pathlib import Path

import torch
import typer

import hime_core as hime
from hime_core.analysis.support import read_photo, support
from hime_core.common import defaults
from hime_core.common.progress import Bar
from hime_core.engine.asking import shared_length
from hime_core.engine.forcing import Prefix, branch, log_probabilities
from hime_core.evaluation.runner import read_answers
from hime_core.models.families import image_token_places
from hime_core.objects.english import article
from hime_core.objects.vocabulary import coco_vocabulary

_LENS_DEPTH = 0.82  # the best of six depths on the first photos
_BLOCKS = 4  # a side, that are masked in turn

type Point = tuple[float, float]  # across and down, from 0 to 1


def peak(grid: torch.Tensor) -> Point:
    row, column = divmod(int(grid.argmax()), grid.shape[1])
    return (column + 0.5) / grid.shape[1], (row + 0.5) / grid.shape[0]


def masking(vlm: hime.VLM, photo: Prefix, places: torch.Tensor, noun: str) -> torch.Tensor:
    """How far "Yes" falls behind "No" when the question cannot see a block of image tokens."""
    asked = vlm.encoder.text_ids(f"Is there {noun}?")
    ids = torch.tensor([asked[shared_length([asked, vlm.encoder.text_ids("?")]) :]]).expand(_BLOCKS**2, -1)
    mask, cache = torch.ones(len(ids), photo.mask.shape[1] + ids.shape[1], dtype=torch.long), branch(photo.cache)
    for row, (down, across) in enumerate(product(range(_BLOCKS), repeat=2)):
        mask[row, places.chunk(_BLOCKS)[down].chunk(_BLOCKS, 1)[across].flatten()] = 0
    cache.batch_repeat_interleave(len(ids))
    steps = photo.last_position + 1 + torch.arange(ids.shape[1])
    states = vlm.model.base_model(input_ids=ids, attention_mask=mask, position_ids=steps, cache=cache).last_hidden_state
    yes, no = (log_probabilities(vlm, states[:, -1])[:, vlm.answer_ids(word)[0]] for word in ("Yes", "No"))
    return (no - yes).view(_BLOCKS, _BLOCKS)


@torch.no_grad()
def points(vlm: hime.VLM, photo: Path, names: list[str], masked: list[str]) -> dict[str, dict[str, Point]]:
    """Where each kind of map points, for each category."""
    query, states, found = vlm.encode(photo, persist=True), [], {}
    places = image_token_places(vlm.model, vlm.processor, query.tokens["input_ids"], query.layout)
    assert places is not None
    with vlm.editing():
        with vlm.layers[int(_LENS_DEPTH * len(vlm.layers))].register_forward_hook(lambda _, __, x: states.append(x[0])):
            prefix = read_photo(vlm, query)
        lens = log_probabilities(vlm, vlm.decoder.norm(states[0][places.flatten()]))
        for name in names:
            noun = f"{article(name)} {name}"
            grids = {
                "attention": support(vlm, prefix, places, noun),
                "logit lens": lens[:, vlm.word_ids(name)[0]].view_as(places),
            }
            grids |= {"masking": masking(vlm, prefix, places, noun)} if name in masked else {}
            found[name] = {"the centre": (0.5, 0.5)} | {kind: peak(grid) for kind, grid in grids.items()}
    return found


def main(data: Path, instances: Path, run: Path, start: int = 56, stop: int = 128, model: str = defaults.MODEL) -> None:
    """RUN has the original's captions of DATA, and INSTANCES is COCO's file of boxes. Masking is for named objects."""
    coco, vlm, captions = json.loads(instances.read_bytes()), hime.load(model), read_answers(run)["original"]
    names, images = ({entry["id"]: entry for entry in coco[part]} for part in ("categories", "images"))
    boxes: dict[str, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for note in coco["annotations"]:
        size = images[note["image_id"]]["width"], images[note["image_id"]]["height"]
        box = [value / side for value, side in zip(note["bbox"], 2 * size, strict=True)]
        boxes[str(note["image_id"])][names[note["category_id"]]["name"]].append(box)
    hits, tries = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for sample in Bar([s for s in hime.read_dataset(data)[start:stop] if s.image_id in boxes], desc="Pointing"):
        own, named = boxes[sample.image_id], [m.object for m in coco_vocabulary().find(captions[sample.image_id])]
        for name, kinds in points(vlm, sample.image, list(own), named).items():
            for group, (kind, (x, y)) in product(["all", "named"][: 1 + (name in named)], kinds.items()):
                tries[group, kind] += 1
                hits[group, kind] += any(0 <= x - left <= w and 0 <= y - top <= h for left, top, w, h in own[name])
    for (group, kind), count in sorted(tries.items()):
        if (group, kind) != ("all", "masking"):
            print(f"{kind}, {group} objects: {hits[group, kind] / count:.0%} of {count}")


if __name__ == "__main__":
    typer.run(main)
