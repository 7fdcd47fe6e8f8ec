import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from browser import chromium, running_app
from PIL import Image
from tiny_models import save_tiny_detector, save_tiny_model

import hime_core as hime
from hime_ui.cli.main import main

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


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HIME_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HIME_DTYPE", "float32")  # a random model is all near-ties, which bf16 breaks by chance
        yield


@pytest.fixture(scope="session")
def reference_data():
    if "HIME_TEST_DATA" not in os.environ:
        pytest.skip("HIME_TEST_DATA does not name a folder with coco/ and reference/")
    return Path(os.environ["HIME_TEST_DATA"])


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


@pytest.fixture(scope="session")
def calibration_file(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("calibration"), seed=1)


@pytest.fixture(scope="session")
def held_out_file(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("held_out"), seed=2)


@pytest.fixture(scope="session")
def samples(calibration_file):
    return hime.read_dataset(calibration_file)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tiny_model("idefics3", tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def vlm(tiny_folder):
    return hime.load(tiny_folder, device="cpu", dtype=torch.float32)


@pytest.fixture(scope="session")
def profile(vlm, samples):
    return hime.fit(vlm, samples, pairs=["given", "add"])


@pytest.fixture(scope="session")
def profile_file(profile, tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "tiny.safetensors"
    profile.save(path)
    return path


@pytest.fixture(scope="session")
def detector_folder(tmp_path_factory):
    return save_tiny_detector(tmp_path_factory.mktemp("detector"))


@pytest.fixture(scope="session")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="session")
def tiny_app(tiny_folder, profile_file, detector_folder):
    with running_app("--model", tiny_folder, "--profile", profile_file, "--detector", detector_folder) as url:
        yield url


@pytest.fixture
def cli(capsys):
    """Run `hime` in this process. Returns its standard output, or its error line if it `fails`."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        assert bool(exit_info.value.code) == fails, exit_info.value.code
        return exit_info.value.code if fails else capsys.readouterr().out

    return run


@pytest.fixture
def tiny(tiny_folder, profile_file):
    """The options that choose the tiny model."""
    return ["--model", tiny_folder, "--profile", profile_file]
