import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hime_core as hime
from hime_core.common.files import ASSETS
from hime_core.objects.vocabulary import coco_vocabulary

ROOT = Path(__file__).parents[2]


def test_fit_then_compare(cli, vlm, tiny_folder, detector_folder, calibration_file, samples, tmp_path):
    out, photos = tmp_path / "new.safetensors", [sample.image for sample in samples[:4]]
    cli("fit", calibration_file, "--out", out, "--model", tiny_folder, "--pairs", "swap")
    command = ["compare", *photos, "--model", tiny_folder, "--profile", out, "--method", "nullu", "--json"]
    for judge, present in [
        (["--truth", calibration_file], [sample.objects for sample in samples[:4]]),
        (["--objects", "Sofa, kites, Lamps"], [{"couch", "kite", "lamp"}] * 4),
    ]:
        printed = json.loads(cli(*command, *judge, "--detector", detector_folder))
        assert [entry["image"] for entry in printed] == [str(photo) for photo in photos]
        assert any(entry["original"]["mentions"] for entry in printed)
        for entry, truth in zip(printed, present, strict=True):
            for mention in entry["original"]["mentions"] + entry["edited"]["mentions"]:
                if (name := mention["object"]) in coco_vocabulary().categories:
                    expected = ("present", 1) if name in truth else ("hallucinated", 0)
                    assert (mention["verdict"], mention["confidence"]) == expected
                else:
                    assert "Asked" in mention["reason"]
    assert "Invented objects removed: " in cli(*command[:-1], "--detector", "none")


def test_mistakes_end_in_one_line(cli, tiny, tiny_folder, calibration_file, samples, tmp_path):
    photo, no_model = [samples[0].image, "--objects", "dog"], ["--model", tmp_path]
    for arguments, cause in [
        (["compare", tmp_path / "gone.jpg"], "no photo"),
        (["compare", *photo, *no_model], "not a transformers checkpoint"),
        (["compare", *photo, "--model", tiny_folder], "No profile is shipped"),
        (["compare", *photo, *tiny, "--method", "random", "--k", 99], "holds 32"),
        (["compare", *photo, *tiny, "--k", 0], "k"),
        (["compare", *photo, *tiny, "--prompt", "<image>"], "reserves"),
        (["compare", *photo, *no_model, "--prompt", "x" * 5000], "limit"),
        (["compare", *photo, *no_model, "--max-new-tokens", 10**6], "token limit"),
        (["compare", *photo, *no_model, "--beams", 17], "beams"),
        (["compare", samples[0].image, *tiny, "--detector", tiny_folder], "object detector"),
        (["fit", calibration_file, "--out", calibration_file], "not a profile"),
        (["evaluate", "llava-bench", calibration_file, "--out", tmp_path], "--judge-url"),
    ]:
        error = cli(*arguments, fails=True)
        assert cause in error
        assert "\n" not in error


def test_a_terminal_that_lacks_a_letter_shows_it_escaped(tmp_path):
    files = [tmp_path / "before.jsonl", tmp_path / "apr\xe8s.jsonl"]
    for file in files:
        file.write_text('{"image_id": 1, "caption": "a dog"}\n')
    (tmp_path / "truth.jsonl").write_text('{"image": "1.jpg", "image_id": 1, "objects": ["dog"]}\n')
    command = [sys.executable, "-m", "hime_ui", "score", "chair", *files, "--truth", tmp_path / "truth.jsonl"]
    assert rb"apr\xe8s" in subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONIOENCODING": "ascii"})


def test_a_model_that_is_no_vision_language_model_is_refused(detector_folder):
    with pytest.raises(hime.HimeError, match="vision-language"):
        hime.load(detector_folder)


@pytest.mark.real
def test_a_wheel_installed_elsewhere_compares_with_the_shipped_profile(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    shutil.rmtree(source)
    photo = shutil.copy(ASSETS / "examples" / "cat.jpg", tmp_path)
    environment = os.environ | {"PYTHONPATH": str(site), "HIME_DTYPE": ""}

    def run(*command):
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    (entry,) = json.loads(run(site / "bin" / "hime", "compare", photo, "--json", "--max-new-tokens", "16"))
    for side in (entry["original"], entry["edited"]):
        assert ("cat", "present") in {(mention["object"], mention["verdict"]) for mention in side["mentions"]}
    for folder in ("assets", "hime_ui/templates"):
        installed = site / ("hime_core/assets" if folder == "assets" else folder)
        files = [file.relative_to(ROOT / folder) for file in (ROOT / folder).rglob("*.*") if file.suffix != ".png"]
        assert all((installed / file).is_file() for file in files)
