"""The paper's six baselines, each against its formula written plainly on transformers alone."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from plain import PROMPT, Plain
from plain_decoders import plain_dola, plain_opera, plain_vcd
from scipy.spatial.distance import jensenshannon
from servers import serving
from tiny_models import save_tiny_grounder

import hime_core as hime
from hime_core.engine.values import PhotoPrompt
from hime_core.judging.grounding import found_box, load_any_detector
from hime_core.judging.verdicts import Finding
from hime_core.methods.decoders import halc, opera
from hime_core.methods.decoders.dola import Dola
from hime_core.methods.decoders.halc import Halc
from hime_core.methods.decoders.helpers import KEY_VARIABLE
from hime_core.methods.decoders.lure import MASK, Lure
from hime_core.methods.decoders.opera import Opera
from hime_core.methods.decoders.vcd import Noise, Vcd
from hime_core.methods.decoders.woodpecker import Woodpecker
from hime_core.objects.claims import find_claims
from hime_core.objects.english import sentences

TOKENS = 24


def written(decoder, vlm, samples, beams=1, tokens=TOKENS, prompt=PROMPT):
    prompts = [PhotoPrompt(sample.image, prompt) for sample in samples]
    return decoder.generate(vlm, prompts, None, tokens, beams)


def texts(*arguments, **options):
    return [generation.text for generation in written(*arguments, **options)]


@pytest.fixture(scope="module")
def plain(tiny_folder, vlm):
    return Plain(tiny_folder, vlm.identity.image_settings)


@pytest.fixture(scope="module")
def originals(vlm, samples):
    return vlm.caption([sample.image for sample in samples], max_new_tokens=TOKENS)


@pytest.fixture
def denied(originals, monkeypatch):
    """The checker denies every second object that the original names."""
    objects = set(sorted({claim.object for text in originals for claim in find_claims(text)})[::2])

    def ask(self, image, claims, known=None):
        found = {claim.noun: 0.1 if claim.object in objects else 0.9 for claim in claims}
        (known if known is not None else {}).update(found)
        return [found[claim.noun] for claim in claims]

    monkeypatch.setattr(hime.Checker, "ask", ask)
    monkeypatch.setattr(hime.Checker, "verify", lambda *given: [Finding("unsure", c, "") for c in ask(*given)])
    return objects


def named(text):
    return {claim.object for claim in find_claims(text)}


@pytest.mark.parametrize("step", [0, 500, 999])
def test_the_noise_is_that_of_diffusion_taken_step_by_step(step):
    signal, variance = 1.0, 0.0
    for t in range(step + 1):
        beta = 1e-5 + (5e-3 - 1e-5) / (1 + math.exp(6 - 12 * t / 999))
        signal, variance = signal * math.sqrt(1 - beta), (1 - beta) * variance + beta
    noised = Noise(step, 0)(torch.full((400, 400), 2.0))
    assert (noised.mean(), noised.std()) == pytest.approx((2 * signal, math.sqrt(variance)), rel=0.01)


def test_vcd_follows_its_formula(vlm, plain, samples, originals):
    expected = [plain_vcd(plain, sample.image, Noise(999, 0), 2.0, 0.1, TOKENS) for sample in samples[:3]]
    assert texts(Vcd(alpha=2, noise=999), vlm, samples[:3]) == expected != originals[:3]


@pytest.mark.parametrize("norm", [False, True])
def test_dola_follows_its_formula(vlm, plain, samples, originals, monkeypatch, norm):
    monkeypatch.setattr(Dola, "early_layers", lambda *unused: [0, 1, 2])
    expected = [plain_dola(plain, sample.image, [0, 1, 2], norm, TOKENS) for sample in samples[:3]]
    assert texts(Dola(norm=norm), vlm, samples[:3]) == expected != originals[:3]


@pytest.mark.parametrize("opening, rollbacks", [(2, 0), (0, 4)])
def test_opera_follows_its_formula(vlm, plain, samples, monkeypatch, opening, rollbacks):
    monkeypatch.setattr(opera, "OPENING", opening)
    decoder = Opera(penalty=20, scale=100, candidates=3, threshold=2, rollbacks=rollbacks)
    expected = [plain_opera(plain, sample.image, decoder, 2, opening, 14) for sample in samples[:3]]
    assert texts(decoder, vlm, samples[:3], 2, 14) == [text for text, _ in expected]
    assert [text for text, _ in expected] != texts(replace(decoder, penalty=0, rollbacks=0), vlm, samples[:3], 2, 14)
    assert max(made for _, made in expected) == rollbacks


@pytest.mark.parametrize("beams", [1, 3])
def test_neutral_opera_ends_and_bans_as_transformers_does(vlm, samples, monkeypatch, beams):
    common = np.bincount([t for g in written(Vcd(0, 0), vlm, samples) for t in g.tokens]).argsort()[::-1].tolist()
    for name, value in (("eos_token_id", common[2:5:2]), ("suppress_tokens", common[:1])):
        monkeypatch.setattr(vlm.model.generation_config, name, value)
    expected = vlm.generate([vlm.encode(sample.image) for sample in samples], [None], TOKENS, beams)
    assert written(Opera(penalty=0, candidates=9, rollbacks=0), vlm, samples, beams) == expected
    assert len({len(generation.tokens) for generation in expected}) > 1


def test_halc_contrasts_the_most_unlike_crops_both_ways():
    for seed in range(20):
        logits = 2 * np.random.default_rng(seed).normal(size=(4, 30))
        p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        pairs = sorted(((i, j) for i in range(4) for j in range(i)), key=lambda ij: -jensenshannon(*p[list(ij)]))[:2]
        expected = {
            max(np.flatnonzero(p[a] >= 0.1 * p[a].max()), key=lambda t: logits[a, t] - 0.7 * logits[b, t])
            for pair in pairs
            for a, b in (pair, pair[::-1])
        }
        assert set(Halc(alpha=0.7).proposals(torch.tensor(logits))) == expected


def test_halcs_crops_grow_around_the_box_and_stay_in_the_photo():
    sizes = [view.size for view in halc.crops(Image.new("RGB", (400, 200)), (0.25, 0.5, 0.25, 0.5), 4, 0.5)]
    assert sizes == [(50, 50), (100, 100), (150, 150), (213, 200)]
    assert halc.crops(Image.new("RGB", (1, 1)), (1.2, 0, 0, 0), 2, 0.5)[0].size == (1, 1)


def test_halc_changes_a_caption_only_from_a_doubted_word_to_what_a_crop_suggests(vlm, samples, originals, denied):
    decoder, changed = Halc(alpha=1, detector=None), 0
    mended = texts(decoder, vlm, samples[:6])
    for new, old in zip(mended, originals, strict=False):
        first = next((claim.start for claim in find_claims(old) if claim.object in denied), None)
        assert new.startswith(old[:first].rpartition(" ")[0].rstrip("\ufffd")) if first is not None else new == old
        changed += new != old
    assert changed
    assert sum(len(named(text) & denied) for text in mended) < sum(len(named(t) & denied) for t in originals[:6])
    assert mended[:3] == [texts(decoder, vlm, [sample])[0] for sample in samples[:3]]


@pytest.mark.parametrize("decoder", [Woodpecker(detector=None), Lure(uncertainty=0)])
def test_a_mended_caption_has_no_denied_object_and_is_never_blank(vlm, samples, originals, denied, decoder):
    mended = texts(decoder, vlm, samples)
    changed = [(new, old) for new, old in zip(mended, originals, strict=True) if new != old]
    assert changed and all(mended)
    assert all(named(old) & denied and not named(new) & denied for new, old in changed)


def test_a_sentence_is_finished_anew_or_left_out_and_the_others_stay(vlm, samples, monkeypatch):
    from hime_core.engine.values import Generation
    from hime_core.methods.decoders import rewriting

    def said(text):
        return Generation.of([*vlm.answer_ids(text), *vlm.end_tokens], vlm.tokenizer, vlm.end_tokens)

    caption = said("A cat sits. It sees a dog there. A bus waits. The dog runs. A dog eats. A dog naps. The end.")
    endings = iter([" bird. More", " kite flies.", " cat sits.", " cow and"])

    def continued(vlm, openings, *unused):
        ids = [[*opening.kept, *vlm.answer_ids(next(endings)[1:])] for opening in openings]
        return [Generation.of(own, vlm.tokenizer, ()) for own in ids]

    monkeypatch.setattr(rewriting, "continued", continued)
    faulty = rewriting.Faulty(None, None, caption, {"dog"})
    (new,) = rewriting.rewritten(vlm, [faulty], lambda _, claims: {c.object for c in claims} & {"kite"}, None, 200)
    assert sentences(new.text) == ["A cat sits.", "It sees a bird.", "A bus waits.", "The end."]


def test_woodpecker_answers_whether_a_thing_is_there_by_its_check(vlm, samples, monkeypatch):
    monkeypatch.setattr(
        hime.Checker, "verify", lambda _, __, claims: [Finding("unsure", float(c.object == "dog"), "") for c in claims]
    )
    ask = {
        thing: texts(Woodpecker(detector=None), vlm, samples[:1], prompt=f"Is there {thing} in the image?")[0]
        for thing in ("a dog", "a dining table", "a red dog")
    }
    assert (ask["a dog"], ask["a dining table"]) == ("Yes.", "No.")
    assert ask["a red dog"] not in ("Yes.", "No.")


def test_lure_sends_a_hosted_revisor_the_photo_and_the_masks_of_its_formula(vlm, plain, samples, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "key-1")
    requests, expected, kept = [], [], 0
    for sample, caption in zip(samples, written(Vcd(0, 0), vlm, samples), strict=True):
        inputs, text, first = plain.inputs(sample.image), caption.text, {}
        ids = torch.cat([inputs.pop("input_ids"), torch.tensor([caption.tokens])], 1)
        logits = plain.model(**{**inputs, "attention_mask": None}, input_ids=ids).logits[0, -len(caption.tokens) - 1 :]
        for claim in find_claims(text):
            first.setdefault(claim.object, -logits[caption.token_at(claim.start)].log_softmax(0).max())
        for claim in reversed(find_claims(text)):
            word = len(caption.text[: claim.start + 1].split())
            if first[claim.object] > 4 or word > 0.8 * len(caption.text.split()):
                text = text[: claim.start] + MASK + text[claim.end :]
        expected += [text] * (MASK in text)
        kept += len(find_claims(text))

    def revise(request):
        requests.append((request.headers["Authorization"], json.loads(request.body)))
        return 200, {"choices": [{"message": {"content": "a dog"}}]}

    with serving(revise) as url:
        revised = texts(Lure(uncertainty=4, rewriter="revisor", url=url), vlm, samples)
    contents = [body["messages"][0]["content"] for _, body in requests]
    assert [content[0]["text"].partition("\n\n")[2] for content in contents] == expected
    assert kept and revised.count("a dog") == len(expected) > 0
    assert {(key, body["model"]) for key, body in requests} == {("Bearer key-1", "revisor")}
    assert all(content[1]["type"] == "image_url" for content in contents)


def test_woodpecker_takes_a_grounding_detector_and_another_model(vlm, tiny_folder, samples, originals, tmp_path):
    grounder, photo = str(save_tiny_grounder(tmp_path)), samples[0].image
    assert texts(Woodpecker(threshold=0, detector=grounder), vlm, samples[:2]) == originals[:2]
    assert set(load_any_detector(grounder).find(photo, ["lamp", "dog"]).boxes) == {"lamp", "dog"}
    (new,) = texts(Woodpecker(threshold=1, detector=grounder, rewriter=str(tiny_folder)), vlm, samples[:1])
    assert named(originals[0]) and new != originals[0]


def test_a_detectors_box_is_mirrored_back(detector_folder, samples, monkeypatch):
    detector = load_any_detector(str(detector_folder))
    box = torch.tensor([0.2, 0.4, 0.1, 0.3]).logit()
    with detector._model.bbox_predictor.register_forward_hook(lambda _, __, out: box.expand_as(out)):
        assert found_box(str(detector_folder), samples[0].image, "dog") == pytest.approx((0.8, 0.4, 0.1, 0.3))
    assert found_box(str(detector_folder), samples[0].image, "lamp") is None
