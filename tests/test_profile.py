import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from scipy.stats import entropy
from tiny_models import save_tiny_model

import hime_core as hime
from hime_core.analysis import his
from hime_core.analysis.inspection import direction_words, pair_scores
from hime_core.common.progress import listening
from hime_core.editing.settings import METHODS
from hime_core.engine import features
from hime_core.engine.fast.drafting import drafted_greedy
from hime_core.engine.fast.kv import reserved_cache
from hime_core.profile import shipped_profiles
from hime_core.workflows.compare import CaptionMemo, Decoding, write_captions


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
        (lambda: save_file(tensors, path, metadata | {"hime_profile": "2"}), "upgrade"),
        (lambda: save_file(tensors, path), "not a HIME profile"),
        (lambda: save_file(tensors | {"hime/add:read": torch.zeros(5)}, path, metadata), "damaged"),
    ]:
        write()
        with pytest.raises(hime.HimeError, match=cause):
            hime.Profile.load(path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"k": 33}, "holds 32"),
        ({"k": 0}, "k"),
        ({"layers": range(2, 2)}, "holds no layer"),
        ({"layers": "2:1"}, "holds no layer"),
        ({"layers": "0:4"}, "only 3"),
        ({"layers": "1-3"}, "START:STOP"),
        ({"strength": float("nan")}, "strength"),
        ({"method": "magic"}, "no method 'magic'"),
        ({"pairs": "own"}, "no own pairs"),
        ({"rank": 3}, "rank"),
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
    for read, write in edit.factors.values():
        removed = torch.linalg.eigvalsh(write.T @ read).flip(0)
        np.testing.assert_allclose(removed, [strength] * k + [0] * (len(removed) - k), atol=1e-5)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, 10**6))
def test_his_is_scipys_kl_and_its_complement_spans_zero_to_one(seed):
    p, q = np.random.default_rng(seed).integers(0, 50, (2, 4, his.BINS)).astype(float)
    scores = his.his(p, q)
    np.testing.assert_allclose(scores, entropy(p + 1, q + 1, axis=1))
    weights = his.complement(scores)
    assert (weights[scores.argmax()], weights[scores.argmin()]) == (0, 1)


def test_one_pairs_his_is_the_profile_of_that_pair_alone(vlm, samples):
    sample = samples[0]
    alone = hime.fit(vlm, [sample], with_grounded=False)
    np.testing.assert_allclose(pair_scores(vlm, sample.image, sample.truthful, sample.hallucinated).his, alone.his)


def test_a_tokens_own_embedding_reads_as_that_token(vlm):
    row = vlm.model.get_output_embeddings().weight[vlm.answer_ids("dog")[0]]
    ((words, _),) = direction_words(vlm, row[None])
    assert words[0] == "dog"


def test_pairs_without_labels_fit_every_method_but_grounded(vlm, samples):
    fitted = hime.fit(vlm, [replace(sample, objects=None) for sample in samples])
    assert fitted.methods == ["hime", "nullu", "random"]
    assert fitted.edit().setting.method == "hime"


def test_threads_never_see_each_others_edit(vlm, profile, samples):
    edits = [None, profile.edit("random", k=24, layers=range(3), weighting="uniform")] * 4
    alone = [vlm.caption(samples[0].image, edit=edit, max_new_tokens=8) for edit in edits]
    start = threading.Barrier(len(edits))

    def caption(edit):
        start.wait()
        return vlm.caption(samples[0].image, edit=edit, max_new_tokens=8)

    with ThreadPoolExecutor(len(edits)) as pool:
        assert list(pool.map(caption, edits)) == alone
    assert alone[0] != alone[1]


def test_captions_stream_and_a_known_one_is_not_generated_again(vlm, profile, samples):
    memo, write, seen = CaptionMemo(), partial(write_captions, vlm, samples[0].image, Decoding("Describe.", 6)), []
    with listening(lambda message, texts: seen.append(texts)):
        texts = memo.captions([None, profile.edit()], write)
        assert (len(seen), seen[-1]) == (7, texts)
        assert memo.captions([profile.edit(strength=0), profile.edit()], write) == texts
        assert len(seen) == 7


def test_a_right_draft_takes_few_steps(vlm, samples):
    query, steps = vlm.encode(samples[0].image), []
    ids = vlm.model.generate(**vlm.encoder.collate([query]), max_new_tokens=40)[0, len(query) :].tolist()
    inputs = {**vlm.encoder.collate([query]), "cache": reserved_cache(vlm.model.config, len(query), 40)}
    with vlm.layers[0].register_forward_hook(lambda *arguments: steps.append(1)):
        drafted = vlm.model.generate(
            **inputs, max_new_tokens=40, custom_generate=partial(drafted_greedy, [ids], inputs)
        )
    assert drafted[0, len(query) :].tolist() == ids
    assert len(steps) < len(ids) / 4


def test_packed_layers_follow_a_change_of_the_weights(tiny_folder, samples):
    model = hime.load(tiny_folder)
    before = model.caption(samples[0].image, max_new_tokens=8)
    model.layers[0].mlp.down_proj.weight.neg_()
    assert model.caption(samples[0].image, max_new_tokens=8) != before


def test_the_feature_cache_is_bounded_and_keeps_uploads_off_the_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("HIME_CACHE", str(tmp_path))
    monkeypatch.setattr(features, "MEMORY_BYTES", 1000)
    monkeypatch.setattr(features, "DISK_BYTES", 1000)
    cache, computed = features.FeatureCache(None), []

    def get(photo, persist):
        if cache.get(key := cache.key({"x": torch.tensor([photo])}), persist) is None:
            computed.append(photo)
            made = cache.put(key, {"y": torch.zeros(100)})
            if persist:
                cache.persist(key, made)

    for photo in (1, 1, 2, 3, 1):
        get(photo, persist=False)
    assert computed == [1, 2, 3, 1]
    assert not cache.folder.exists()
    for photo in range(4, 9):
        get(photo, persist=True)
    assert len(list(cache.folder.glob("[!.]*"))) == 2


def test_the_shipped_profiles_hold_32_directions_for_every_method_and_layer():
    shipped = {model.name: hime.Profile.load(path) for path, model in shipped_profiles().items()}
    assert set(shipped) == {f"HuggingFaceTB/SmolVLM-{size}-Instruct" for size in ("256M", "500M")}
    for fitted in shipped.values():
        for method in METHODS:
            edit = fitted.edit(method, k=32, layers=range(fitted.model.depth), weighting="uniform")
            assert len({site.layer for site in edit.factors}) == fitted.model.depth
