"""No command destroys a file."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from made_up import write_lines

import hime_core as hime
from hime_core.common.files import staged


def test_a_report_replaces_only_a_report(cli, tmp_path):
    answers = write_lines(tmp_path / "a.jsonl", [{"caption": "A dog.", "objects": ["dog"]}])
    os.link(answers, tmp_path / "linked.html")
    (tmp_path / "notes.html").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for report, cause in [("a.jsonl", "also an input"), ("linked.html", "also an input"), ("notes.html", "not one of")]:
        assert cause in cli("score", "chair", answers, "--report", tmp_path / report, fails=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    for _ in range(2):
        cli("score", "chair", answers, "--report", tmp_path / "report.html")


def test_a_profile_is_replaced_only_when_that_is_asked_for(
    cli, tiny_folder, profile_file, calibration_file, held_out_file, tmp_path, monkeypatch, one_candidate
):
    mine = shutil.copy(profile_file, tmp_path / "mine")
    to_mine = ["--model", tiny_folder, "--out", mine]
    for command in ("fit", "tune"):
        assert "--replace" in cli(command, calibration_file, *to_mine, fails=True)
    assert mine.read_bytes() == profile_file.read_bytes()
    cli("tune", held_out_file, *to_mine, "--profile", mine, "--method", "nullu")
    tuned = mine.read_bytes()
    assert "--replace" in cli("tune", calibration_file, *to_mine, "--method", "nullu", fails=True)
    assert mine.read_bytes() == tuned
    cli("fit", calibration_file, *to_mine, "--no-grounded", "--replace")
    assert not hime.Profile.load(mine).provenance.tuned


def test_the_next_export_clears_up_after_a_killed_one_and_not_after_a_running_one(vlm, profile, tmp_path):
    script = """
import os, sys
from hime_core.common.files import staged
with staged(sys.argv[1]) as draft:
    draft.mkdir()
    (draft / "model.safetensors").write_text("half")
    os._exit(9)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "out"], cwd=Path(__file__).parents[2])
    assert len(list(tmp_path.iterdir())) == 1
    (tmp_path / ".hime-my-notes").mkdir()
    (tmp_path / "out").mkdir()
    with staged(tmp_path / "other") as running:
        running.write_text("whole")
        hime.export(vlm, profile.edit(), tmp_path / "out", "merged")
    assert {path.name for path in tmp_path.iterdir()} == {".hime-my-notes", "other", "out"}


@pytest.mark.parametrize("format", ["lora", "merged"])
def test_an_export_is_readable_by_others_and_by_other_runtimes(vlm, profile, tmp_path, format):
    out = hime.export(vlm, profile.edit("random", k=20), tmp_path / "out", format)
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    assert '"do_image_splitting": false' in (out / "preprocessor_config.json").read_text()
    assert ("--max-lora-rank 32" in (out / "README.md").read_text(encoding="utf-8")) == (format == "lora")
