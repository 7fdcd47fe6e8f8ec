"""Files past a limit are refused before they are expanded."""

import json
import tracemalloc
from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import hime_core as hime
from hime_core.common import defaults
from hime_core.evaluation.results import shipped_results
from hime_ui.page import uploads


def rewritten(profile_file, path, change, **model):
    with safe_open(profile_file, "pt") as file:
        metadata = file.metadata()
    provenance = json.loads(metadata["provenance"])
    provenance["model"] |= model
    tensors = {name: change(name, tensor) for name, tensor in load_file(profile_file).items()}
    save_file(tensors, path, metadata | {"provenance": json.dumps(provenance)})
    return path


def test_a_profile_must_have_the_models_shapes(vlm, profile_file, tmp_path):
    def emptied(name, tensor):
        return tensor if name.startswith("his") else torch.zeros(3, 0, *[600_000] * (tensor.ndim - 2))

    path = rewritten(profile_file, tmp_path / "wide", emptied, width=600_000)
    with pytest.raises(hime.HimeError, match="width 600000, but"):
        uploads.check_profile(path, vlm.identity, shared=True)
    with pytest.raises(hime.HimeError, match="0 directions"):
        hime.Profile.load(path)
    path = rewritten(profile_file, tmp_path / "wordy", lambda name, tensor: tensor, family="x" * 5_000_000)
    with pytest.raises(hime.HimeError, match="limit of 4 MB"):
        uploads.check_profile(path, vlm.identity, shared=True)


def test_a_profile_without_gains_exports_nothing(cli, tiny_folder, profile_file, tmp_path):
    path = rewritten(profile_file, tmp_path / "zero", lambda name, t: t * 0 if name.endswith("changes") else t)
    error = cli("export", "--out", tmp_path / "out", "--model", tiny_folder, "--profile", path, fails=True)
    assert "changes nothing" in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("opening", "entry", "count", "closing", "cause"),
    [
        ("[", "0,", 2_500_000, "0]", "limit of 4 MB"),
        ("[", "0,", 500_000, "0]", "valid dictionary"),
        ('{"benchmark": "x", "data": "x", "photos": 1, "metrics": {}, "arms": [', "0,", 500_000, "0]}", "arms.0"),
    ],
)
def test_scores_that_are_none_take_little_memory(tmp_path, opening, entry, count, closing, cause):
    (tmp_path / "scores.json").write_text(opening + entry * count + closing)
    tracemalloc.start()
    with pytest.raises(hime.HimeError, match=cause):
        uploads.open_scores(tmp_path / "scores.json", shared=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 2**20


def test_scores_cannot_be_made_to_draw_a_huge_page(tmp_path):
    results, path = shipped_results(defaults.MODEL)["500M-paper-methods"], tmp_path / "scores.json"
    path.write_text(results.model_copy(update={"arms": results.arms[:1] * 65}).model_dump_json())
    with pytest.raises(hime.HimeError, match="at most 64 settings"):
        uploads.open_scores(path, shared=True)
    document = results.model_dump()
    document["arms"][1]["changed"][0]["original"]["mentions"] *= 2
    path.write_text(json.dumps(document))
    with pytest.raises(hime.HimeError, match="in order"):
        uploads.open_scores(path, shared=True)


def test_photos_are_cached_for_all_visits_together(tmp_path):
    for number in range(30):
        Image.new("RGB", (8, 8)).save(tmp_path / f"{number}.png")
        uploads.open_photo(str(tmp_path / f"{number}.png"))
    assert len(uploads.open_photo.cache) == 8
    with pytest.raises(hime.HimeError, match="upload it again"):
        uploads.open_photo(str(tmp_path / "expired.png"))


@pytest.mark.parametrize("text", ["a dog " * 1400, "\U0001f600" * 1000])
def test_long_pairs_and_prompts_are_refused_before_any_work(vlm, samples, tmp_path, monkeypatch, text):
    long = [replace(sample, hallucinated=text) for sample in samples]
    monkeypatch.setattr(vlm, "editing", None)
    for work in (
        lambda: hime.fit(vlm, long),
        lambda: hime.calibrate(vlm, long, tmp_path),
        lambda: hime.pair_scores(vlm, samples[0].image, "A dog.", text),
    ):
        with pytest.raises(hime.HimeError, match="at most 4,000 characters and 1,024 tokens"):
            work()
    with pytest.raises(hime.HimeError, match="the limit is"):
        vlm.caption(samples[0].image, text)
