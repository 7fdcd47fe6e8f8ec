"""Saved work is reused only when it is the same work."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import write_dataset
from safetensors.torch import load_file, save_file

import hime_core as hime
from hime_core.analysis.calibration import Calibration
from hime_core.common.keys import work_key
from hime_core.evaluation.runner import read_answers
from hime_core.workflows.screening import Screen

values = st.recursive(st.integers() | st.text(max_size=3) | st.none(), lambda inner: st.lists(inner, max_size=3))


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from("abcd"), values, min_size=1), values)
def test_a_key_changes_with_each_input_and_not_with_their_order(inputs, other):
    assert work_key(**inputs) == work_key(**dict(reversed(inputs.items())))
    for name, value in inputs.items():
        assert (work_key(**inputs | {name: other}) == work_key(**inputs)) == (other == value)


def change_weight(folder, part):
    """In its last row, which the fingerprint that ties a profile to its model does not read."""
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    next(tensor for name, tensor in weights.items() if part in name and tensor.ndim == 2)[-1] += 0.5
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def change_text(folder, name, old, new):
    text = (folder / name).read_text(encoding="utf-8")
    assert old in text
    (folder / name).write_text(text.replace(old, new, 1), encoding="utf-8")


MODEL_CHANGES = {
    "output layer": partial(change_weight, part="lm_head"),
    "vision tower": partial(change_weight, part="vision_model"),
    "generation": partial(change_text, name="generation_config.json", old='"eos_token_id": 2', new='"eos_token_id": 9'),
    "chat template": partial(change_text, name="chat_template.jinja", old="User", new="Human"),
    "configuration": partial(change_text, name="config.json", old='"silu"', new='"gelu"'),
    "image processor": partial(change_text, name="processor_config.json", old="0.5", new="0.4"),
    "tokeniser": partial(change_text, name="tokenizer.json", old='"use_regex": true', new='"use_regex": false'),
}


@pytest.mark.parametrize("change", [None, *MODEL_CHANGES])
def test_a_run_goes_on_with_a_moved_model_and_not_with_a_changed_one(
    vlm, profile, tiny_folder, held_out_file, tmp_path, change
):
    chair, copy = hime.Chair(hime.read_dataset(held_out_file)[:2]), shutil.copytree(tiny_folder, tmp_path / "model")
    first = hime.evaluate(vlm, profile, chair, tmp_path / "run", max_new_tokens=2)
    if change is None:
        assert hime.evaluate(hime.load(copy), profile, chair, tmp_path / "run", max_new_tokens=2).arms == first.arms
        return
    MODEL_CHANGES[change](copy)
    with pytest.raises(hime.HimeError, match="differs in: the model's weights, generation settings"):
        hime.evaluate(hime.load(copy), profile, chair, tmp_path / "run", max_new_tokens=2)


def test_cached_features_follow_the_vision_towers_weights(vlm, tiny_folder, samples, tmp_path):
    change_weight(copy := shutil.copytree(tiny_folder, tmp_path / "model"), "vision_model")
    old, new = (model.encode(samples[0].image, persist=True).features for model in (vlm, hime.load(copy)))
    assert not torch.equal(*old.values(), *new.values())


def test_calibration_redoes_just_what_a_changed_input_determines(
    vlm, tiny_folder, detector_folder, tmp_path, monkeypatch, one_candidate
):
    (tmp_path / "photos").mkdir()
    labelled, done = hime.read_dataset(write_dataset(tmp_path / "photos", seed=7)), set()
    photos = [replace(sample, objects=None) if number % 2 else sample for number, sample in enumerate(labelled)]
    for owner, name in [(hime.Detector, "detect"), (Calibration, "measure_pairs"), (Screen, "_measure")]:
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, name=name, **k: done.add(name) or real(*a, **k))
    change_weight(other_detector := shutil.copytree(detector_folder, tmp_path / "detector"), "bbox")
    MODEL_CHANGES["output layer"](other_model := shutil.copytree(tiny_folder, tmp_path / "model"))
    usual = {"vlm": vlm, "samples": photos, "detector": partial(hime.Detector, detector_folder), "method": "nullu"}
    for change, expected in [
        ({}, {"detect", "measure_pairs", "_measure"}),
        ({}, set()),
        ({"detector": partial(hime.Detector, other_detector)}, {"detect"}),  # which gives the same labels
        ({"samples": [replace(sample, truthful="A bed.") for sample in photos]}, {"measure_pairs", "_measure"}),
        ({"vlm": hime.load(other_model)}, {"measure_pairs", "_measure"}),
    ]:
        done.clear()
        assert "grounded" not in hime.calibrate(work=tmp_path / "work", **usual | change).methods
        assert done == expected, change


def test_two_profiles_edits_are_two_arms_and_neither_is_scored_on_its_own_photos(vlm, profile, held_out_file, tmp_path):
    photos = hime.read_dataset(held_out_file)
    other = hime.fit(vlm, photos[:4], methods=["hime", "nullu"])
    edits = [fitted.edit("nullu", k=3, layers="0:3") for fitted in (profile, other)]
    assert edits[0].label == edits[1].label
    results = hime.evaluate(vlm, profile, hime.Chair(photos[4:]), tmp_path / "run", edits, max_new_tokens=6)
    for arm, edit in zip(results.arms[1:], edits, strict=True):
        answer = read_answers(tmp_path / "run")[arm.name][photos[4].image_id]
        assert answer == vlm.caption(photos[4].image, edit=edit, max_new_tokens=6)
    with pytest.raises(hime.HimeError, match="fitted on 4 of these"):
        hime.evaluate(vlm, profile, hime.Chair(photos), tmp_path / "all", edits)


def test_greedy_is_greedy_whatever_the_checkpoint_asks_for(vlm, profile, tiny_folder, held_out_file, tmp_path):
    copy, photos = shutil.copytree(tiny_folder, tmp_path / "model"), hime.read_dataset(held_out_file)[:2]
    change_text(copy, "generation_config.json", "{", '{"repetition_penalty": 5.0, "no_repeat_ngram_size": 1,')
    hime.evaluate(hime.load(copy), profile, hime.Chair(photos), tmp_path / "run")
    assert list(read_answers(tmp_path / "run")["original"].values()) == vlm.caption([s.image for s in photos])
    manifest = json.loads((tmp_path / "run" / "manifest.json").read_text())
    assert manifest["ignored_generation_settings"]["repetition_penalty"] == 5


@pytest.mark.parametrize("command", ["fit", "tune"])
def test_a_dataset_is_read_with_the_synonyms(cli, tiny_folder, calibration_file, tmp_path, monkeypatch, command):
    (tmp_path / "words.txt").write_text("dog\n")
    arguments = [
        calibration_file,
        "--model",
        tiny_folder,
        "--out",
        tmp_path / "p",
        "--synonyms",
        tmp_path / "words.txt",
    ]
    assert "'frisbee' is none of the vocabulary's" in cli(command, *arguments, fails=True)
