from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain import Plain
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import hime_core as hime
from hime_core.analysis.calibration import Calibration
from hime_core.analysis.near_misses import Judged
from hime_core.analysis.soft_counts import SoftCounts
from hime_core.editing.edit import HeadGains
from hime_core.engine.values import PhotoPrompt
from hime_core.methods.grounded import lessons, prompts, training
from hime_core.methods.grounded.lessons import Lesson, Lessons, read_log_probs
from hime_core.methods.grounded.objective import GUARDS, Objective, worth
from hime_core.methods.grounded.requirements import gain_shape
from hime_core.methods.grounded.training import Learner
from hime_core.objects.english import sentences
from hime_core.objects.vocabulary import coco_vocabulary
from hime_core.workflows.trials import OTHER_PROMPTS


def with_changes(profile, changes):
    return replace(profile, subspaces=profile.subspaces | {"grounded": HeadGains(changes, changes[:, 0, :, 0].abs())})


def test_gradients_equal_finite_differences_of_the_plain_model(vlm, profile, tiny_folder, samples):
    sample, plain = samples[0], Plain(tiny_folder, vlm.identity.image_settings)
    start, step = 0.2 * torch.randn(2, *gain_shape(vlm), generator=torch.Generator().manual_seed(0))
    ids, asked = vlm.answer_ids(sample.truthful), PhotoPrompt(sample.image, profile.provenance.prompt)

    def log_likelihood(changes):
        dense = plain.edited(with_changes(profile, changes).edit())
        logits = dense.model(**dense.inputs(sample.image, sample.truthful)).logits[0, -len(ids) - 1 : -1]
        return logits.log_softmax(-1)[range(len(ids)), ids].sum().item()

    changes = start.clone().requires_grad_()
    ours = read_log_probs(vlm, asked, ids, with_changes(profile, changes).edit())[range(len(ids)), ids].sum()
    assert ours.item() == pytest.approx(log_likelihood(start), abs=1e-3)
    ours.backward()
    expected = (log_likelihood(start + 0.01 * step) - log_likelihood(start - 0.01 * step)) / 0.02
    assert (changes.grad * step).sum() == pytest.approx(expected, rel=0.01)
    assert all(parameter.grad is None for parameter in vlm.model.parameters())


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 1000), st.integers(1, 12))
def test_the_divergence_is_at_most_the_whole_kl_and_equals_it_if_every_token_is_kept(seed, kept):
    before, after = (2 * torch.randn(2, 5, 12, generator=torch.Generator().manual_seed(seed))).log_softmax(2)
    whole, top = torch.nn.functional.kl_div(after, before, log_target=True, reduction="none").sum(1), before.topk(kept)
    lesson = Lesson(None, top.indices, top.values)
    assert (lesson.divergence(after) > -1e-4).all()
    assert (lesson.divergence(after) <= whole + 1e-4).all()
    torch.testing.assert_close(lesson.divergence(before), torch.zeros(5), atol=1e-5, rtol=0)
    if kept == 12:
        torch.testing.assert_close(lesson.divergence(after), whole, atol=1e-4, rtol=0)


def test_a_true_mention_is_worth_more_of_a_noun_that_is_often_false():
    worths = worth(Judged((), [], {"floor": 1.0, "table": float(photo % 2)}) for photo in range(100))
    assert worths == pytest.approx({"floor": 0.5, "table": 1.5}, abs=0.02)


def test_a_guard_weighs_more_while_it_is_broken_and_the_first_layers_stay_as_they_are():
    learner, broken = Learner((4, 2, 3, 5), first=1), torch.tensor([0.1, -0.1, *[0.0] * (len(GUARDS) - 2)])
    for _ in range(100):
        (learner.gains().changes - 0.2).square().sum().backward()
        learner.step(broken.clone(), pace=0.3)
    multiples = learner.guard_weights / torch.tensor([guard.weight for guard in GUARDS])
    assert multiples[:3].tolist() == pytest.approx([training.GUARD_RANGE[1], training.GUARD_RANGE[0], 1])
    gains = learner.gains()
    assert gains.first_layer == 1
    torch.testing.assert_close(gains.changes[1:], torch.full((3, 2, 3, 5), 0.2), atol=0.01, rtol=0)


def test_the_fit_lowers_the_false_nouns_of_its_lessons(vlm, samples, tmp_path):
    edit, words = hime.fit(vlm, samples, work=tmp_path).edit(), coco_vocabulary()
    taught = Lessons(Calibration(vlm, samples, hime.common.defaults.PROMPT, words, 0), next(tmp_path.glob("lessons-*")))
    counts, totals = SoftCounts(vlm, words.categories), torch.zeros(2)
    for request, (judged, *_) in zip(taught.requests, taught, strict=True):
        sides = [read_log_probs(vlm, request.asked, judged.tokens, own) for own in (None, edit)]
        totals += torch.stack([counts.false_listed(judged, side) + counts.false_other(judged, side) for side in sides])
    assert totals[1] < totals[0]


def test_the_original_has_a_mean_loss_of_one_a_photo_and_breaks_each_guard_by_its_margin(vlm, samples, tmp_path):
    words, vocabulary = coco_vocabulary(), vlm.model.get_output_embeddings().out_features
    taught = Lessons(Calibration(vlm, samples, hime.common.defaults.PROMPT, words, 0), tmp_path)
    taught.prepare("")
    goal = Objective(vlm, words.categories, taught)
    terms = [
        goal.terms(r, lesson, lesson.original(vocabulary)) for r, lesson in zip(taught.requests, taught, strict=True)
    ]
    loss, broken = (torch.stack(part).sum(0) / len(samples) for part in zip(*terms, strict=True))
    assert loss == pytest.approx(1, abs=1e-3)
    margins = {guard.name: guard.sign * (1 - guard.bound) for guard in GUARDS}
    found = {guard.name: value for guard, value in zip(GUARDS, broken.tolist(), strict=True) if abs(value) > 1e-4}
    assert "true_listed" in found
    assert found == pytest.approx({name: margins[name] for name in found}, abs=1e-3)


def test_the_short_prompts_are_varied_and_hold_no_sentence_of_those_that_tuning_asks():
    asked = list(map(prompts.short_prompt, range(192)))
    assert len(set(asked)) > 140
    assert not {part for prompt in asked for part in sentences(prompt)} & set(sentences(" ".join(OTHER_PROMPTS)))


def test_a_model_that_denies_nothing_is_told_so(vlm, samples, monkeypatch):
    monkeypatch.setattr(hime.Checker, "ask", lambda self, image, claims, known: [0.99] * len(claims))
    with pytest.raises(hime.HimeError, match="nothing to learn from"):
        hime.fit(vlm, [replace(samples[0], objects=None)])


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(1, 4), st.integers(0, 2), st.floats(0.1, 4))
def test_k_is_a_slice_of_each_layers_heads_and_strength_a_power_of_their_gains(profile, k, first, strength):
    whole, edit = profile.edit(), profile.edit(k=k, layers=(first, 3), strength=strength)
    assert {site.layer for site in edit.factors} == set(range(first, 3))
    for site, (gains, _) in edit.factors.items():
        effects = profile.subspaces["grounded"].effects[site.layer]
        chosen = effects >= effects.topk(k).values[-1]
        powers = (strength * chosen).repeat_interleave(len(gains) // len(chosen))
        torch.testing.assert_close(gains, whole.factors[site].gains ** powers)
    assert profile.edit(k=32).label == whole.label


def test_a_profile_with_gains_for_whole_heads_gives_them_to_every_layer(profile_file, tmp_path):
    with safe_open(profile_file, "pt") as file:
        metadata, changes = file.metadata() | {"hime_profile": "2"}, torch.linspace(-1, 1, 24).view(3, 2, 4)
    save_file(load_file(profile_file) | {"grounded:changes": changes}, tmp_path / "old", metadata)
    factors = hime.Profile.load(tmp_path / "old").edit().factors
    stacked = [[factors[layer, matrix].gains for matrix in ("o_proj", "q_proj")] for layer in range(3)]
    assert torch.equal(torch.stack([torch.stack(pair) for pair in stacked]), changes.exp())


@pytest.mark.parametrize(("module", "stop", "again"), [(lessons, 10, 8), (training, 14, 8)])
def test_a_fit_that_is_stopped_midway_goes_on_from_there_to_the_same_gains(
    vlm, profile, samples, tmp_path, monkeypatch, module, stop, again
):
    """The 8 photos give 16 lessons. They are saved 8 at a time, as the gains are here."""
    calls = []

    def reading(*given):
        calls.append(given)
        if len(calls) == stop:
            raise KeyboardInterrupt
        return read_log_probs(*given)

    monkeypatch.setattr(module, "read_log_probs", reading)
    monkeypatch.setattr(training, "_STEPS_A_SAVE", 2)
    with pytest.raises(KeyboardInterrupt):
        hime.fit(vlm, samples, work=tmp_path)
    asked, answer = [], vlm.answer
    monkeypatch.setattr(
        vlm, "answer", lambda queries, edits, *more: asked.extend(edits) or answer(queries, edits, *more)
    )
    monkeypatch.delattr(Calibration, "measure_pairs")
    resumed = hime.fit(vlm, samples, work=tmp_path)
    assert len(calls) - stop == again
    assert None not in asked  # the original's replies were kept
    torch.testing.assert_close(resumed.subspaces["grounded"], profile.subspaces["grounded"])
