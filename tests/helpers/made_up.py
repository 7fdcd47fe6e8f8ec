"""Made-up photos and datasets."""

import json

import numpy as np
from PIL import Image

LABELS = [
    ["dog", "frisbee"],
    ["cat", "couch"],
    ["person", "umbrella"],
    ["pizza", "fork", "dining table"],
    ["car", "person"],
    ["apple"],
    ["bed", "book"],
    ["elephant"],
]


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
    return path


def write_dataset(folder, seed, count=8):
    """Blotchy photos of different sizes, with labels, a human caption and a pair."""
    rng, lines = np.random.default_rng(seed), []
    for index in range(count):
        objects = LABELS[index % len(LABELS)]
        blotches = Image.fromarray(rng.integers(0, 256, (6, 6, 3), dtype=np.uint8))
        blotches.resize((60 + 30 * (index % 3), 60 + 30 * (index % 2))).save(folder / f"photo{index}.png")
        truthful = f"The image shows a {' and a '.join(objects)}."
        lines.append(
            {
                "image": f"photo{index}.png",
                "image_id": 100 * seed + index,
                "objects": objects,
                "captions": [truthful],
                "truthful": truthful,
                "hallucinated": truthful.replace(objects[0], ["kite", "traffic light", "vase and a cup"][index % 3]),
            }
        )
    return write_lines(folder / "photos.jsonl", lines)
