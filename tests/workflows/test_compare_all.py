import csv
import json
import shutil
from pathlib import Path

import pytest
from toys import Knowing

import hime_core as hime
from hime_core.judging.verdicts import mark
from hime_core.workflows.compare import Comparison
from hime_core.workflows.compare_all import ComparedPhoto
from hime_ui.cli.main import main
from hime_ui.photo_report import write_report, write_table


@pytest.fixture
def folder(samples, tmp_path):
    (tmp_path / "photos" / "more").mkdir(parents=True)
    for name, sample in zip(["a.png", "more/b.png", "z.png"], samples, strict=False):
        shutil.copy(sample.image, tmp_path / "photos" / name)
    (tmp_path / "photos" / "broken.jpg").write_text("no photo")
    return tmp_path / "photos"


@pytest.fixture
def run(vlm, profile, folder, tmp_path):
    def run(**setting):
        judge, edit = hime.Checker(vlm, detector=None), profile.edit("random", k=24, **setting)
        return hime.compare_all(vlm, folder, edit, judge, max_new_tokens=8, work=tmp_path / "work")

    return run


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_each_photo_gets_what_it_would_alone(vlm, profile, run):
    compared = {photo.image.name: photo for photo in run()}
    assert "broken.jpg" in compared.pop("broken.jpg").problem
    assert list(compared) == ["a.png", "b.png", "z.png"]
    edit, judge = profile.edit("random", k=24), hime.Checker(vlm, detector=None)
    for photo in compared.values():
        assert photo.comparison == hime.compare(vlm, photo.image, edit, judge, max_new_tokens=8)
        assert photo.comparison.original.is_cut == (vlm.generate([vlm.encode(photo.image)], [None], 8)[0].stop != "end")


def test_only_what_is_new_is_captioned_again(vlm, run, folder, samples, monkeypatch):
    monkeypatch.setattr("hime_core.workflows.compare_all._PHOTOS_A_SAVE", {"cpu": 1})
    written, answer = [], vlm.answer
    monkeypatch.setattr(vlm, "answer", lambda queries, *rest: written.extend(queries) or answer(queries, *rest))

    def captions(work):
        written.clear()
        work()
        return len(written)

    assert captions(lambda: next(run())) == 2
    assert captions(lambda: list(run())) == 4
    assert captions(lambda: list(run(strength=0))) == 0
    assert captions(lambda: list(run(strength=0.5))) == 3
    shutil.copy(samples[3].image, folder / "a.png")
    assert captions(lambda: list(run())) == 2


def test_the_command_lists_an_unreadable_photo_and_writes_the_rest(tiny, folder, tmp_path, capsys):
    table, report = tmp_path / "out.csv", tmp_path / "out.html"
    command = ["compare", folder, *tiny, "--detector", "none", "--max-new-tokens", 8, "--json"]
    for _ in range(2):  # the second run replaces the files of the first
        with pytest.raises(SystemExit, match="1 of 4 photos could not be read"):
            main([str(part) for part in (*command, "--csv", table, "--report", report)])
        printed = {entry["image"]: entry for entry in json.loads(capsys.readouterr().out)}
    *good, bad = rows(table)
    assert bad["error"] == printed[str(folder / "broken.jpg")]["error"]
    assert [row["edited"] for row in good] == [printed[row["image"]]["edited"]["text"] for row in good]
    assert report.read_text(encoding="utf-8").count("data:image/jpeg") == len(good) == 3


@pytest.mark.parametrize("option", ["--csv", "--report"])
def test_other_files_are_not_overwritten(cli, folder, tmp_path, option):
    (tmp_path / "mine").write_text("image,notes\n")
    assert "is not one of our" in cli("compare", folder, "--model", "nowhere", option, tmp_path / "mine", fails=True)
    assert (tmp_path / "mine").read_text() == "image,notes\n"


def test_the_worst_photo_comes_first_and_text_stays_text(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    captions = {
        "clean.png": ["A dog.", "A dog."],
        "mended.png": ["A dog and a lamp.", "A dog."],
        "=1+1.png": ["A dog <script>.", ' @SUM(A1), a lamp,\nand a "kite".'],
        "lost.png": ["A dog.", "Nothing."],
    }
    compared = []
    for name, texts in captions.items():
        shutil.copy(samples[0].image, name)
        compared.append(ComparedPhoto(Path(name), Comparison(tuple(mark(name, texts, Knowing("dog"))))))
    write_table(tmp_path / "out.csv", compared)
    table = rows(tmp_path / "out.csv")
    assert [row["image"] for row in table] == ["'=1+1.png", "lost.png", "mended.png", "clean.png"]
    assert (table[0]["edited"], table[0]["true_lost"]) == ("'" + captions["=1+1.png"][1], "dog")
    write_report(tmp_path / "out.html", compared, "<b>about")
    page = (tmp_path / "out.html").read_text(encoding="utf-8")
    assert "<script>" not in page
    assert "<b>about" not in page
    assert page.index("=1+1.png") < page.index("lost.png") < page.index("mended.png") < page.index("clean.png")
