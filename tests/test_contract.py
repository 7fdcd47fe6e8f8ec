"""Every family, loaded from a folder as a user would, against the plain float64 reference."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import PeftModel
from plain import Plain
from tiny_models import FAMILIES, WIDTH, save_tiny_model
from tiny_ports import PORTS, save_tiny_port

import hime_core as hime
from hime_core.analysis.capture import capture
from hime_core.editing.edit import Factors, Site
from hime_core.engine.arms import answer
from hime_core.engine.asking import Interview
from hime_core.engine.forcing import teacher_force
from hime_core.engine.generate import Engine
from hime_core.engine.values import PhotoPrompt
from hime_core.evaluation.runner import read_answers
from hime_core.methods import METHODS
from hime_core.models.checkpoint import find_checkpoint

TOKENS = 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # a GPU brings in the Triton kernel and the CUDA graphs
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(scope="module", params=[*FAMILIES, "idefics3-tiled", *PORTS])
def family(request, samples, tmp_path_factory):
    name, _, tiled = request.param.partition("-")
    folder = (save_tiny_port if name in PORTS else save_tiny_model)(name, tmp_path_factory.mktemp(name))
    vlm = hime.load(folder, tiled=bool(tiled), device=DEVICE, dtype=torch.float32)
    plain = Plain(folder, vlm.identity.image_settings)
    his, differences = plain.algorithm_1(samples)
    return SimpleNamespace(vlm=vlm, profile=hime.fit(vlm, samples), plain=plain, his=his, differences=differences)


def dense_operators(edit):
    return {
        site.layer: torch.eye(WIDTH, dtype=torch.float64) - write.double().T @ read.double()
        for site, (read, write, _) in edit.factors.items()
    }


def caption_logits(vlm, sample, edit):
    with vlm.editing([edit]):
        hidden = teacher_force(vlm, [vlm.encode(sample.image)], [sample.truthful]).hidden
        return vlm.model.get_output_embeddings()(hidden)[0].double().cpu()


def test_his_equals_the_paper(family):
    assert family.his.min() > 0
    np.testing.assert_allclose(family.profile.his, family.his, rtol=1e-2)  # an entry may fall across a bin's edge


def test_features_of_a_padded_batch_equal_the_paper(family, samples):
    queries = [family.vlm.encode(sample.image) for sample in samples]
    true, false = capture(family.vlm, queries, [s.truthful for s in samples], [s.hallucinated for s in samples])
    ours = (true.features - false.features).permute(1, 2, 0, 3)
    for pooled, name in zip(ours, ["hime", "without-sink", "nullu"], strict=True):
        np.testing.assert_allclose(pooled, family.differences[name], atol=1e-4)


def test_a_padded_batch_counts_what_single_runs_count(family, samples):
    queries = [family.vlm.encode(sample.image, "Say " + "more " * n) for n, sample in enumerate(samples[:3])]
    texts = [sample.hallucinated for sample in samples[:3]]
    (together,) = capture(family.vlm, queries, texts)
    for row, (query, text) in enumerate(zip(queries, texts, strict=True)):
        (alone,) = capture(family.vlm, [query], [text])
        assert (together.counts[row] - alone.counts[0]).abs().sum() <= 2
        assert (alone.counts.sum(-1) == (len(query) + len(family.vlm.answer_ids(text))) ** 2).all()
        torch.testing.assert_close(together.features[row], alone.features[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["hime", "nullu"])
def test_projectors_equal_the_paper(family, method):
    his = family.profile.his
    weights = 1 - (his - his.min()) / (his.max() - his.min()) if method == "hime" else np.ones(3)
    operators = dense_operators(family.profile.edit(method=method, k=3, layers=range(3)))
    for layer in range(3):
        v = np.linalg.svd(family.differences[method][layer])[2][:3].T
        expected = np.eye(WIDTH) - weights[layer] * v @ v.T
        np.testing.assert_allclose(operators.get(layer, np.eye(WIDTH)), expected, atol=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_hooks_equal_the_dense_weights(family, samples, method):
    edit, sample = family.profile.edit(method=method, k=4, layers=range(1, 3), weighting="uniform"), samples[0]
    maps = {"grounded": {"o_proj": "input", "q_proj": "output"}, "nullu": {"down_proj": "output"}}
    sides = maps.get(method, {"down_proj": "output", "up_proj": "input"})
    assert {site.matrix: own.side for site, own in edit.factors.items()} == sides
    dense = family.plain.edited(edit)
    ours = caption_logits(family.vlm, sample, edit)
    expected = dense.model(**dense.inputs(sample.image, sample.truthful)).logits[0, -len(ours) :].detach()
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(ours, caption_logits(family.vlm, sample, None), atol=1e-2)


@pytest.mark.parametrize("method", METHODS)
def test_strength_zero_is_the_identity(family, samples, method):
    edit = family.profile.edit(method=method, strength=0)
    assert torch.equal(caption_logits(family.vlm, samples[0], edit), caption_logits(family.vlm, samples[0], None))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("beams", [1, 3])
def test_batched_captions_equal_plain_single_runs(family, samples, beams, method):
    photos = [sample.image for sample in samples[:3]]
    edit = family.profile.edit(method=method, k=4, layers=range(3), weighting="uniform")
    dense = family.plain.edited(edit)
    ours = family.vlm.caption(photos, edit=edit, max_new_tokens=TOKENS, num_beams=beams)
    assert ours == [dense.caption(photo, TOKENS, beams) for photo in photos]


@pytest.mark.parametrize("beams", [1, 2])
def test_each_row_decodes_under_its_own_edit(family, samples, beams):
    vlm, photo = family.vlm, samples[1].image
    edits = [None, *(family.profile.edit(method=m, k=k, weighting="uniform") for m, k in [("hime", 8), ("nullu", 2)])]
    edits.append(family.profile.edit("grounded", k=3))
    together = [generation.text for generation in vlm.generate([vlm.encode(photo)] * 4, edits, TOKENS, beams)]
    assert together == [vlm.caption(photo, edit=edit, max_new_tokens=TOKENS, num_beams=beams) for edit in edits]
    assert together[0] == family.plain.caption(photo, TOKENS, beams)


def test_drafts_change_no_caption(family, samples):
    vlm, query = family.vlm, family.vlm.encode(samples[0].image)
    edit = family.profile.edit(method="random", k=2, strength=0.3, weighting="uniform")
    original, edited = vlm.generate([query] * 2, [None, edit], 3 * TOKENS)
    for drafts in ([original], [edited], [replace(edited, tokens=edited.tokens[:9] + original.tokens), original]):
        assert vlm.generate([query], [edit], 3 * TOKENS, drafts=drafts) == [edited]


def test_steps_of_fixed_shape_change_no_caption(family, samples, monkeypatch):
    """What a CUDA graph records, here simply called."""
    vlm, edit = family.vlm, family.profile.edit(method="random", k=2, strength=0.3, weighting="uniform")
    queries = [vlm.encode(sample.image, "Say " + "more " * n) for n in (0, 3) for sample in samples[:2]]

    def captions(recorder):
        monkeypatch.setattr(vlm.engine, "recorder", recorder)
        texts = vlm.generate(queries[1:3], [None, edit], 2 * TOKENS) + vlm.generate(queries, [edit], TOKENS)
        texts += vlm.generate(queries[1:3], [edit], TOKENS, num_beams=3)
        return texts + vlm.generate(
            queries[2:3], [edit], 2 * TOKENS, drafts=[replace(texts[1], tokens=texts[1].tokens[:9]), texts[0]]
        )

    assert captions(vlm.engine.recorder or SimpleNamespace(replayer=lambda step: iter(step, None))) == captions(None)


def test_photos_seen_together_have_the_features_they_have_alone(family, samples):
    encoder = family.vlm.encoder
    photos = [encoder._process(sample.image, "Hi") for sample in samples]
    together = encoder._run_vision_tower(photos)
    for photo in photos:
        torch.testing.assert_close(
            together[photo.key], encoder._run_vision_tower([photo])[photo.key], atol=1e-4, rtol=1e-4
        )


def test_an_evaluation_holds_every_methods_captions(family, held_out_file, tmp_path):
    photos, edits = hime.read_dataset(held_out_file)[:2], [family.profile.edit(method) for method in METHODS]
    results = hime.evaluate(family.vlm, family.profile, hime.Chair(photos), tmp_path, edits, max_new_tokens=TOKENS)
    answers = read_answers(tmp_path)
    for arm, edit in zip(results.arms, [None, *edits], strict=True):
        assert answers[arm.name][photos[1].image_id] == family.vlm.caption(
            photos[1].image, edit=edit, max_new_tokens=TOKENS
        )


def test_questions_that_share_a_photo_get_the_answers_they_get_alone(family, samples):
    vlm, edit = family.vlm, family.profile.edit(method="random", k=8, weighting="uniform")
    prompts = ["Is there a dog?", "Is there a very long traffic light in the image?"]
    queries = [vlm.encode(sample.image, prompt) for prompt in prompts for sample in samples[:3]]
    assert next(vlm.answer(queries, [edit], TOKENS)) == [vlm.generate([query], [edit], TOKENS)[0] for query in queries]


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("prompts", [["Say"], ["Say", "Say a lot more"]])
def test_prompts_read_in_chunks_and_once_for_all_edits_change_no_answer(family, samples, monkeypatch, prompts, beams):
    vlm = family.vlm
    queries = [vlm.encode(s.image, prompt + " now" * n) for prompt in prompts for n, s in enumerate(samples[:3])]
    edits = [None, *(family.profile.edit("random", k=8, layers=(first, 3), weighting="uniform") for first in (2, 1))]
    alone = [[vlm.generate([query] * 2, [edit] * 2, TOKENS, beams)[0] for query in queries] for edit in edits]
    monkeypatch.setattr("hime_core.engine.fast.prompts._CPU_TOKENS", 2 * len(queries[-1]))
    assert list(vlm.answer(queries, edits, TOKENS, beams)) == alone


def test_an_edit_touches_only_the_decoder_and_leaves_nothing_behind(family):
    vlm = family.vlm
    before = {name: tensor.clone() for name, tensor in vlm.model.state_dict().items()}

    def hooked():
        return {module for module in vlm.model.modules() if module._forward_hooks or module._forward_pre_hooks}

    idle = hooked()
    with (
        pytest.raises(KeyError),
        vlm.editing([family.profile.edit(method="hime", layers=range(3), weighting="uniform")]),
    ):
        assert hooked() - idle == {part for layer in vlm.layers for part in (layer.mlp.up_proj, layer.mlp.down_proj)}
        raise KeyError
    assert hooked() == idle
    assert all(torch.equal(tensor, before[name]) for name, tensor in vlm.model.state_dict().items())


@pytest.mark.parametrize("method", METHODS)
def test_exports_give_the_edited_logits_without_our_code(family, samples, tmp_path, method):
    vlm, sample = family.vlm, samples[1]
    edit = family.profile.edit(method=method, k=4, layers=range(1, 3), weighting="uniform")
    ours = caption_logits(vlm, sample, edit)
    merged = Plain(hime.export(vlm, edit, tmp_path / "merged", format="merged"), {})
    formats = ["adapter", "lora"] if method == "grounded" else ["adapter"]
    adapted = {format: Plain(vlm.checkpoint.folder, vlm.identity.image_settings) for format in formats}
    for format, plain in adapted.items():
        plain.model = PeftModel.from_pretrained(plain.model, hime.export(vlm, edit, tmp_path / format, format))
    for plain in (merged, *adapted.values()):
        logits = plain.model(**plain.inputs(sample.image, sample.truthful)).logits[0, -len(ours) :].detach()
        torch.testing.assert_close(ours, logits, atol=1e-3, rtol=1e-3)
    before, after = (find_checkpoint(folder).weights() for folder in (vlm.checkpoint.folder, tmp_path / "merged"))
    assert {name: t.shape for name, t in before.items()} == {name: t.shape for name, t in after.items()}
    assert sum(not torch.equal(before[name], after[name]) for name in before) == len(edit.factors)


@pytest.mark.parametrize("beams", [1, 2])
def test_the_plain_engine_gives_the_fast_ones_answers_and_captures(family, samples, monkeypatch, beams):
    vlm, edits = family.vlm, [None, family.profile.edit("grounded"), family.profile.edit("hime", weighting="uniform")]
    queries = [vlm.encode(sample.image, "Say " + "more " * n) for n, sample in enumerate(samples[:3])]

    def results():
        answers = [*vlm.answer(queries, edits, TOKENS, beams), vlm.generate(queries, edits, TOKENS, beams)]
        return answers, capture(vlm, queries, [sample.truthful for sample in samples[:3]])[0].features

    fast = results()
    monkeypatch.setattr(vlm, "engine", Engine(vlm))
    answers, features = results()
    assert answers == fast[0]
    torch.testing.assert_close(features, fast[1], atol=1e-4, rtol=0)


def test_any_linear_map_can_be_edited_on_either_side_live_and_in_both_exports(family, samples, tmp_path):
    vlm, sample, generator = family.vlm, samples[1], torch.Generator().manual_seed(0)
    dense, factors = family.plain.edited(family.profile.edit(strength=0)), {}
    maps = [("self_attn.o_proj", "input"), ("self_attn.q_proj", "output"), ("mlp.gate_proj", "output")]
    for rank, (path, side) in enumerate([*maps, ("mlp.down_proj", "input")], start=1):
        weight = dense.model.get_decoder().layers[1].get_submodule(path).weight
        read, write = 0.15 * torch.randn(2, rank, weight.shape[side == "input"], generator=generator)
        factors[Site(1, path.partition(".")[2])] = Factors(read, write, side)
        n = torch.eye(read.shape[1], dtype=torch.float64) - write.double().T @ read.double()
        weight.data = weight.data @ n if side == "input" else n @ weight.data
    edit = replace(family.profile.edit(), factors=factors)
    ours, merged = caption_logits(vlm, sample, edit), Plain(hime.export(vlm, edit, tmp_path / "merged", "merged"), {})
    adapted = Plain(vlm.checkpoint.folder, vlm.identity.image_settings)
    adapted.model = PeftModel.from_pretrained(adapted.model, hime.export(vlm, edit, tmp_path / "lora"))
    for plain in (dense, merged, adapted):
        logits = plain.model(**plain.inputs(sample.image, sample.truthful)).logits[0, -len(ours) :].detach()
        torch.testing.assert_close(ours, logits, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(ours, caption_logits(vlm, sample, None), atol=1e-2)


@pytest.mark.parametrize("most_tokens", [0, 512])  # rows run apart, or as one tree
def test_an_interview_gives_the_answers_and_states_of_plain_single_runs(family, samples, monkeypatch, most_tokens):
    monkeypatch.setattr("hime_core.engine.token_tree._MOST_TOKENS", most_tokens)
    vlm, plain, photo = family.vlm, family.plain, samples[0].image
    interview = Interview(vlm, photo)
    questions = [f"Say if there is {thing}?" for thing in ("a dog", "a very long traffic light", "a cat", "a dog")]
    yes, no = (vlm.answer_ids(word) for word in ("Yes", "No"))
    differ = next(index for index, pair in enumerate(zip(yes, no, strict=False)) if len(set(pair)) > 1)
    expected = []
    for question in questions:
        inputs = plain.inputs(photo, "Yes", question)
        logits = plain.model(**inputs).logits[0, differ - len(yes) - 1].detach()
        expected.append(logits[yes[differ]] - logits[no[differ]])
    np.testing.assert_allclose(interview.yes_log_odds(questions), expected, atol=2e-3)
    with torch.no_grad():
        expected = [
            plain.model(**plain.inputs(photo, "", q), output_hidden_states=True).hidden_states for q in questions
        ]
    np.testing.assert_allclose(
        interview.ask(questions, [1])[:, 0], [e[2][0, -1] for e in expected], atol=1e-3, rtol=1e-3
    )
    openings = ["The image shows a dog", "a cat", "The image shows a dog and a bus"]
    expected = [plain.run(photo, text)[1][:2, -1] for text in openings]
    np.testing.assert_allclose(interview.read(openings, [0, 1]), expected, atol=1e-3, rtol=1e-3)


NEUTRAL = [
    "vcd alpha=0 beta=0",
    "dola beta=1",
    "opera penalty=0 rollbacks=0 beams=2",
    "halc threshold=0 detector=none",
    "woodpecker threshold=0 detector=none",
    "lure uncertainty=1000 late=1",
]
ACTIVE = [
    "vcd",
    "dola",
    "opera threshold=3",
    "halc threshold=1 views=2 detector=none",
    "woodpecker detector=none",
    "lure",
]


@pytest.mark.parametrize("neutral, active", list(zip(NEUTRAL, ACTIVE, strict=True)))
def test_a_decoder_is_neutral_when_asked_and_alike_alone_and_in_a_padded_batch(family, samples, neutral, active):
    vlm, (neutral, active) = family.vlm, (family.profile.arm(f"random k=8 {text}") for text in (neutral, active))
    prompts = [PhotoPrompt(sample.image, "Say " + "more " * n) for n, sample in enumerate(samples[:2])]
    without, same, changed = answer(vlm, prompts, [replace(neutral, decoder=None), neutral, active], 14, 1)
    assert same == without
    assert changed[:1] == next(answer(vlm, prompts[:1], [active], 14, 1))
