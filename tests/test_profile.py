from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_models import save_tiny_model

import hime_core as hime
from hime_core.editing.provenance import Measurement, Tuned
from hime_core.methods import METHODS
from hime_core.profile import shipped_profiles


def test_a_saved_profile_gives_the_same_edits(profile, profile_file, samples):
    loaded = hime.Profile.load(profile_file)
    assert loaded.provenance == profile.provenance
    assert [photo.image_id for photo in loaded.provenance.photos] == [sample.image_id for sample in samples]
    np.testing.assert_array_equal(loaded.scores["add"], profile.scores["add"])
    for method in METHODS:
        assert loaded.edit(method, pairs="add").digest == profile.edit(method, pairs="add").digest


def test_a_profile_for_another_model_is_refused_by_name(profile, samples, tmp_path):
    other = hime.load(save_tiny_model("idefics3", tmp_path / "other", seed=1))
    with pytest.raises(hime.HimeError, match=r"fitted for .*tiny.*not for .*other"):
        other.caption(samples[0].image, edit=profile.edit())


def test_damaged_and_newer_profiles_say_what_to_do(profile_file, tmp_path):
    tensors, path = load_file(profile_file), tmp_path / "bad.safetensors"
    with safe_open(profile_file, "pt") as file:
        metadata = file.metadata()
    for write, cause in [
        (lambda: path.write_bytes(profile_file.read_bytes()[:-100]), "damaged"),
        (lambda: save_file(tensors, path, metadata | {"hime_profile": "4"}), "upgrade"),
        (lambda: save_file(tensors, path), "not a HIME profile"),
        (lambda: save_file(tensors | {"hime/add:read": torch.zeros(5)}, path, metadata), "damaged"),
        (lambda: save_file(tensors | {"grounded:changes": torch.zeros(3, 2, 5)}, path, metadata), "damaged"),
    ]:
        write()
        with pytest.raises(hime.HimeError, match=cause):
            hime.Profile.load(path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "random", "k": 33}, "holds 32"),
        ({"k": 0}, "k"),
        ({"layers": range(2, 2)}, "holds no layer"),
        ({"layers": "2:1"}, "holds no layer"),
        ({"layers": "0:4"}, "only 3"),
        ({"layers": "1-3"}, "START:STOP"),
        ({"strength": float("nan")}, "strength"),
        ({"method": "magic"}, "no method 'magic'"),
        ({"pairs": "own"}, "no own pairs"),
        ({"method": "grounded", "target": "both"}, "must be `down`"),
        ({"method": "nullu", "sink": "drop"}, "must be `keep`"),
    ],
)
def test_impossible_settings_are_refused(profile, options, cause):
    with pytest.raises(hime.HimeError, match=cause):
        profile.edit(**options)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.sampled_from(["hime", "nullu", "random"]), st.integers(1, 8), st.integers(0, 2), st.floats(0.1, 1))
def test_an_edit_shrinks_exactly_k_directions_by_its_strength(profile, method, k, first, strength):
    edit = profile.edit(method, k=k, layers=range(first, 3), strength=strength, weighting="uniform")
    assert {site.layer for site in edit.factors} == set(range(first, 3))
    for read, write, _ in edit.factors.values():
        removed = torch.linalg.eigvalsh(write.T @ read).flip(0)
        np.testing.assert_allclose(removed, [strength] * k + [0] * (len(removed) - k), atol=1e-5)


def test_every_method_is_fitted_without_labels_and_only_grounded_gains_from_them(vlm, samples):
    labelled, bare = (hime.fit(vlm, [replace(s, objects=o) for s in samples[:2]]) for o in (frozenset({"dog"}), None))
    assert bare.methods == list(METHODS)
    assert [m for m in METHODS if bare.edit(m).digest != labelled.edit(m).digest] == ["grounded"]


def test_the_shipped_profiles_are_small_and_take_a_k_of_32_for_every_method_and_layer():
    assert sum(path.stat().st_size for path in shipped_profiles()) <= 15e6
    shipped = {model.name: hime.Profile.load(path) for path, model in shipped_profiles().items()}
    assert set(shipped) == {f"HuggingFaceTB/SmolVLM-{size}-Instruct" for size in ("256M", "500M")}
    for fitted in shipped.values():
        for method in METHODS:
            edit = fitted.edit(method, k=32, pairs="swap", layers=range(fitted.model.depth), weighting="uniform")
            first = 8 if method == "grounded" and "500M" in fitted.model.name else 0  # it has no gains before that
            assert {site.layer for site in edit.factors} == set(range(first, fitted.model.depth))


def test_the_default_is_the_winner_that_hallucinated_least(profile):
    for method, chair_i, wins in [("grounded", 4, True), ("hime", 1, False), ("nullu", 3, True)]:
        measured = Measurement(
            photos=9, vocabulary="hime", original={"chair_i": 5}, edited={"chair_i": chair_i}, verdict=""
        )
        profile = profile.with_tuned(Tuned(setting=profile.setting(method), beats_original=wins, measured=measured))
    assert profile.edit().setting.method == "nullu"
