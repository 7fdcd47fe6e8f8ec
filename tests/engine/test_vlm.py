import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hime_core as hime
from hime_core.engine import features
from hime_core.engine.generate import Engine
from hime_core.engine.values import Generation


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


def test_a_batch_that_runs_out_of_memory_is_split(vlm, samples, monkeypatch):
    photos, generate = [sample.image for sample in samples], vlm.model.generate
    expected = vlm.caption(photos, max_new_tokens=4)

    def cramped(**inputs):
        if len(inputs["input_ids"]) > 3:
            torch.empty(2**50)
        return generate(**inputs)

    monkeypatch.setattr(vlm.model, "generate", cramped)
    assert vlm.caption(photos, max_new_tokens=4) == expected
    assert [[g.text for g in each] for each in vlm.answer(list(map(vlm.encode, photos)), [None, None], 4)] == [
        expected
    ] * 2


def test_a_right_draft_takes_few_steps(vlm, samples):
    query, steps = vlm.encode(samples[0].image), []
    written = vlm.generate([query], [None], 40)
    with vlm.layers[0].register_forward_hook(lambda *arguments: steps.append(1)):
        assert vlm.generate([query], [None], 40, drafts=written) == written
    assert len(steps) < len(written[0].tokens) / 4


@settings(derandomize=True, deadline=None)
@given(st.text("ab é😀\n", max_size=12), st.booleans())
def test_a_generations_offsets_tile_its_text(vlm, text, ended):
    ids = vlm.answer_ids(text)
    generation = Generation.of([*ids, *[2, 0, 0] * ended], vlm.tokenizer, [2])
    assert (generation.text, generation.tokens) == (text.strip(), tuple(ids))
    assert generation.stop == ("end" if ended else "limit")
    pieces = [generation.text[start:end] for start, end in generation.offsets]
    assert "".join(pieces) == generation.text
    for token, piece in zip(ids, pieces, strict=True):
        assert "\ufffd" in (own := vlm.tokenizer.decode([token])) or own.strip() == piece.strip()


def test_a_generation_says_why_it_stopped(vlm, tiny_folder, samples, tmp_path):
    (cut,) = vlm.generate([vlm.encode(samples[0].image)], [None], 5)
    config = shutil.copytree(tiny_folder, tmp_path / "model") / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": [2, cut.tokens[3]]}))
    brief = hime.load(config.parent)
    (ended,) = brief.generate([brief.encode(samples[0].image)], [None], 5)
    assert (cut.stop, len(cut.tokens), ended.stop, ended.tokens) == ("limit", 5, "end", cut.tokens[:3])


def test_the_plain_engine_patches_nothing(tiny_folder, monkeypatch):
    monkeypatch.setenv("HIME_FAST", "0")
    plain = hime.load(tiny_folder)
    with plain.editing():
        assert plain.decoder.config._attn_implementation == "sdpa"
        assert not any("forward" in vars(module) for module in plain.model.modules())


@pytest.mark.parametrize("failing", ["import", "one photo", "a batch"])
def test_the_fast_engine_gives_way_where_it_cannot_run(vlm, tiny_folder, samples, monkeypatch, caplog, failing):
    photos = samples[0].image if failing == "one photo" else [sample.image for sample in samples[:3]]
    expected = vlm.caption(photos, max_new_tokens=6)
    if failing == "import":
        monkeypatch.setitem(sys.modules, "hime_core.engine.fast.engine", None)
    else:
        monkeypatch.setattr("hime_core.engine.fast.prompts.reserved_cache", None)
    other = hime.load(tiny_folder)
    assert other.caption(photos, max_new_tokens=6) == expected
    assert type(other.engine) is Engine
    assert "plain engine" in caplog.text
    caplog.clear()
