import json
import shutil
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from made_up import write_dataset, write_lines
from PIL import Image

import hime_core as hime
from hime_core.evaluation.mme import TASKS
from hime_core.evaluation.results import Results
from hime_core.evaluation.runner import read_answers

SHORT = ["--max-new-tokens", 6]


def test_a_run_folder_holds_every_answer_and_its_scores(cli, tiny, vlm, profile, held_out_file, tmp_path):
    edits = ["--edit", "hime k=3 layers=0:3", "--edit", "nullu paper"]
    printed = json.loads(cli("evaluate", "chair", held_out_file, "--out", tmp_path, *tiny, *SHORT, *edits, "--json"))
    results, answers, samples = Results.load(tmp_path), read_answers(tmp_path), hime.read_dataset(held_out_file)
    assert [arm["name"] for arm in printed["arms"]] == [arm.name for arm in results.arms] == list(answers)
    edit = profile.edit("hime", k=3, layers=range(3))
    assert answers[edit.label] == {s.image_id: vlm.caption(s.image, edit=edit, max_new_tokens=6) for s in samples}
    assert list(json.loads((tmp_path / "manifest.json").read_text())["photos"]) == [s.image_id for s in samples]
    assert 'src="http' not in (tmp_path / "report.html").read_text(encoding="utf-8").split("</head>")[1]


def test_a_killed_run_resumes_with_every_photo_answered_once(cli, tiny, tmp_path):
    out = tmp_path / "run"
    arguments = ["evaluate", "chair", write_dataset(tmp_path, seed=3, count=40), "--out", out, "--batch-size", 2, *tiny]
    arguments += ["--max-new-tokens", 24]
    command = [sys.executable, "-c", "from hime_ui.cli.main import main; main()", *map(str, arguments)]
    journal = out / "answers.jsonl"
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=subprocess.DEVNULL) as process:
        while not journal.exists() or journal.read_bytes().count(b"\n") < 30:
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    before = journal.read_bytes()
    assert before.count(b"\n") < 80
    journal.write_bytes(before + b'{"arm": "original", "id": "3')
    cli(*arguments)
    assert journal.read_bytes().startswith(before)
    counts = Counter((line["arm"], line["id"]) for line in map(json.loads, journal.read_bytes().splitlines()))
    assert (len(counts), set(counts.values())) == (80, {1})


def test_a_folder_takes_more_edits_but_no_other_conditions(cli, tiny, held_out_file, tmp_path):
    run = ["evaluate", "chair", held_out_file, "--out", tmp_path / "run", *tiny]
    cli(*run, *SHORT)
    cli(*run, *SHORT, "--method", "random")
    assert [arm.setting.method for arm in Results.load(tmp_path / "run").arms[1:]] == ["grounded", "random"]
    assert "token limit" in cli(*run, "--max-new-tokens", 7, fails=True)
    assert "something other than a run" in cli("evaluate", "chair", held_out_file, "--out", tmp_path, *tiny, fails=True)


def test_calibration_photos_are_refused_however_they_are_named(vlm, profile, samples, held_out_file, tmp_path):
    sample, stranger = samples[0], hime.read_dataset(held_out_file)[0]
    Image.open(sample.image).resize((100, 100)).save(tmp_path / "resized.jpg")
    for disguised in (replace(sample, image_id="new"), replace(sample, image=tmp_path / "resized.jpg")):
        with pytest.raises(hime.HimeError, match="was fitted on 1 of these"):
            hime.evaluate(vlm, profile, hime.Chair([disguised]), tmp_path / "run")
    namesake = hime.Chair([replace(stranger, image_id=sample.image_id)])
    assert hime.evaluate(vlm, profile, namesake, tmp_path / "run", max_new_tokens=2).photos == 1


def test_pope_runs_from_an_official_file_or_from_labels(cli, tiny, held_out_file, tmp_path):
    lines = [{"question_id": n, "image": "photo0.png", "text": f"Is there {n}?", "label": "yes"} for n in range(3)]
    questions = write_lines(tmp_path / "pope.json", lines)
    cli("evaluate", "pope", questions, "--images", held_out_file.parent, "--out", tmp_path / "a", *tiny, *SHORT)
    cli("evaluate", "pope", held_out_file, "--sampling", "popular", "--out", tmp_path / "b", *tiny, *SHORT)
    assert [len(read_answers(tmp_path / name)["original"]) for name in "ab"] == [3, 30]


def test_mme_runs_on_both_of_its_folder_layouts(cli, tiny, held_out_file, tmp_path):
    for index, task in enumerate(TASKS):
        home = tmp_path / "mme" / task
        photos, sheets = (home / "images", home / "questions_answers_YN") if index % 2 else (home, home)
        for folder in (photos, sheets):
            folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(held_out_file.parent / "photo0.png", photos / "0001.png")
        (photos / "image_list.txt").write_text("0001.png\n")  # as in the real download
        (sheets / "0001.txt").write_text("Is it a dog?\tYes\r\nIs it a cat?\tNo\r\n")
    printed = json.loads(cli("evaluate", "mme", tmp_path / "mme", "--out", tmp_path / "run", *tiny, *SHORT, "--json"))
    assert list(printed["arms"][1]["tasks"]) == TASKS
    assert len(read_answers(tmp_path / "run")["original"]) == 28
    again = json.loads(cli("score", "mme", tmp_path / "run", "--truth", tmp_path / "mme", "--json"))
    assert again["arms"] == printed["arms"]


def test_a_sweep_has_the_grid_both_weightings_and_both_controls(cli, tiny, held_out_file, tmp_path):
    cli(
        "sweep",
        held_out_file,
        "--out",
        tmp_path,
        "--k",
        2,
        "--k",
        5,
        "--layers",
        "1:3",
        "--layers",
        "2:3",
        *tiny,
        *SHORT,
    )
    swept = [arm.setting for arm in Results.load(tmp_path).arms[1:]]
    assert [(s.method, s.k, s.layers[0], s.weighting) for s in swept] == [
        *[("hime", k, first, "his") for first in (1, 2) for k in (2, 5)],
        ("hime", 5, 2, "uniform"),
        ("nullu", 4, 2, "uniform"),
        ("random", 5, 2, "his"),
    ]
    assert '"type":"heatmap"' in (tmp_path / "report.html").read_text(encoding="utf-8").split("</head>")[1]
