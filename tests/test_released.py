"""What users stored with commit a755f60 still opens. The files in released/ were written by that code."""

import json
import shutil
from pathlib import Path

import pytest

import hime_core as hime
from hime_core.evaluation.manifest import Manifest
from hime_core.evaluation.results import Results
from hime_core.evaluation.runner import read_answers
from hime_ui.report import render_report

RELEASED = Path(__file__).with_name("released")


def test_a_released_profile_gives_the_edits_that_it_gave():
    profile, expected = (
        hime.Profile.load(RELEASED / "profile.safetensors"),
        json.loads((RELEASED / "edits.json").read_text()),
    )
    assert profile.methods == list(expected)
    assert profile.edit("grounded").measured.photos == 4
    for method, then in expected.items():
        edit = profile.edit(method)
        norms = {f"{site.layer}.{site.matrix}": float((f.write.T @ f.read).norm()) for site, f in edit.factors.items()}
        assert (edit.label, norms) == (then["label"], pytest.approx(then["norms"], abs=1e-4))


def holds(new, old):
    """Whether `new` has everything that `old` has."""
    if isinstance(old, dict):
        return all(holds(new[name], value) for name, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def test_a_released_run_opens_whole():
    run = RELEASED / "run"
    results = Results.load(run)
    for opened, name in ((results, "scores.json"), (Manifest.load(run), "manifest.json")):
        assert holds(opened.model_dump(mode="json"), json.loads((run / name).read_text(encoding="utf-8")))
    assert [len(answers) for answers in read_answers(run).values()] == [4, 4, 4]
    profile = hime.Profile.load(RELEASED / "profile.safetensors")
    for arm in Manifest.load(run).arms.values():
        assert profile.edit(**dict(arm.setting)).digest == arm.digest, "or the run could not be resumed"
    assert results.arms[2].name in render_report(results, None)


@pytest.mark.parametrize("same_model", [True, False])
def test_a_released_run_goes_on_only_if_the_model_still_answers_as_it_did(
    cli, tiny_folder, profile_file, held_out_file, tmp_path, same_model
):
    model, out = shutil.copytree(tiny_folder, tmp_path / "model"), tmp_path / "run"
    run = ["evaluate", "chair", held_out_file, "--out", out, "--model", model, "--profile", profile_file]
    cli(*run)
    released_fields = json.loads((RELEASED / "run" / "manifest.json").read_text())
    manifest = json.loads((out / "manifest.json").read_text())
    (out / "manifest.json").write_text(json.dumps({name: manifest[name] for name in released_fields}))
    before = (out / "answers.jsonl").read_bytes()
    if same_model:
        cli(*run, "--method", "nullu")
        assert len(Results.load(out).arms) == 3
    else:
        template = model / "chat_template.jinja"
        template.write_text(template.read_text().replace("User", "Human"))
        assert "chat template" in cli(*run, fails=True)
    assert (out / "answers.jsonl").read_bytes().startswith(before)
