import json
import shutil

import pytest
from made_up import write_lines
from toys import Knowing

import hime_core as hime
from hime_core.common.defaults import MAX_CAPTION_CHARACTERS
from hime_core.editing.provenance import MarkCalibration
from hime_ui.cli.main import main


@pytest.fixture
def judge(tiny_folder):
    return ["--model", tiny_folder, "--detector", "none"]


def test_photos_with_one_text_give_what_python_gives(cli, judge, vlm, samples):
    text, photos = "Two TVs hang above some lamps.", [samples[1].image, samples[0].image]
    printed = json.loads(cli("check", *photos, "--text", text, *judge, "--json"))
    expected = [hime.check(hime.Checker(vlm, detector=None), photo, text) for photo in photos]
    assert printed == [{"image": str(p), **caption.model_dump()} for p, caption in zip(photos, expected, strict=True)]
    assert [(text[m["start"] : m["end"]], m["object"]) for m in printed[0]["mentions"]] == [
        ("TVs", "tv"),
        ("lamps", "lamp"),
    ]
    assert "Only English" in cli("check", photos[0], "--text", "Eine Waschmaschine.", *judge)


def test_bad_lines_are_named_and_the_rest_are_checked(judge, samples, tmp_path, capsys, caplog):
    shutil.copy(samples[0].image, tmp_path / "a.png")
    (tmp_path / "broken.png").write_text("not a picture")
    texts = [("gone.png", "A dog."), ("a.png", " "), ("a.png", "x" * (MAX_CAPTION_CHARACTERS + 1))]
    texts += [("broken.png", "A dog."), ("a.png", None), ("a.png", "A lamp.")]
    file = write_lines(tmp_path / "captions.jsonl", [{"image": image, "text": text} for image, text in texts])
    with pytest.raises(SystemExit, match="5 of 6 captions could not be checked"):
        main(["check", str(file), *map(str, judge), "--json"])
    *bad, good = json.loads(capsys.readouterr().out)
    causes = ["no photo", "empty", "limit", "not an image", "needs `image`"]
    for number, (line, cause) in enumerate(zip(bad, causes, strict=True), start=1):
        assert f"line {number}: " in line["error"]
        assert cause in line["error"]
        assert line["error"] in caplog.text
    assert [mention["object"] for mention in good["mentions"]] == ["lamp"]


def test_a_stopped_check_resumes_and_a_changed_photo_or_text_is_checked_again(samples, tmp_path):
    for name, sample in zip("abc", samples, strict=False):
        shutil.copy(sample.image, tmp_path / f"{name}.png")
    file = tmp_path / "captions.csv"
    file.write_text("Image;Caption\na.png;A lamp.\nb.png;A rug.\nc.png;A shelf.\n")

    def asked(lines=3):
        checked = hime.check_all(judge := Knowing("rug"), hime.read_captions(file), tmp_path / "work")
        assert [next(checked).caption.named("present") for _ in range(lines)] == [set(), {"rug"}, set()][:lines]
        return judge.asked

    assert [asked(2), asked(), asked()] == [["lamp", "rug"], ["shelf"], []]
    shutil.copy(samples[5].image, tmp_path / "a.png")
    file.write_text(file.read_text().replace("shelf", "sign"))
    assert asked() == ["lamp", "sign"]


def test_another_calibration_does_not_reuse_saved_findings(vlm, samples, tmp_path):
    lines = hime.read_captions(write_lines(tmp_path / "c.jsonl", [{"image": str(samples[0].image), "text": "A lamp."}]))
    for intercept, verdict in [(-5, "hallucinated"), (5, "present")]:
        checker = hime.Checker(vlm, MarkCalibration(slope=0, intercept=intercept, claims=50), None)
        assert next(hime.check_all(checker, lines)).caption.named(verdict) == {"lamp"}


def test_mistakes_are_refused_before_a_model_is_loaded(cli, samples, tmp_path):
    for arguments, cause in [
        ([samples[0].image], "--text"),
        ([samples[0].image, "--text", " "], "empty"),
        ([tmp_path / "gone.png", "--text", "A dog."], "no photo"),
        ([tmp_path / "gone.jsonl"], "gone.jsonl"),
    ]:
        assert cause in cli("check", *arguments, "--model", tmp_path, fails=True)
