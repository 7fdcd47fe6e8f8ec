from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hime_core as hime
from hime_core.analysis.calibration import Calibration
from hime_core.engine.values import Generation
from hime_core.methods.grounded import correction
from hime_core.methods.grounded.correction import closest_to_zero, correct, counts, extra_tokens, gradients
from hime_core.methods.grounded.lessons import SHORT_TOKENS, Lessons, read_log_probs
from hime_core.objects.vocabulary import coco_vocabulary

TEXTS = ["a dog and some other objects", "a cat and a cat and a cat and a cat", "The image shows a thing"]


def written(vlm, texts):
    return [Generation.of(vlm.answer_ids(text), vlm.tokenizer, ()) for text in texts]


@pytest.fixture(scope="module")
def edit_of(profile):
    return lambda gains: replace(profile, subspaces={"grounded": gains}).edit("grounded")


@pytest.fixture(scope="module")
def taught(vlm, samples, tmp_path_factory):
    calibration = Calibration(vlm, samples, hime.common.defaults.PROMPT, coco_vocabulary(), 0)
    (lessons := Lessons(calibration, tmp_path_factory.mktemp("lessons"))).prepare("")
    return calibration, lessons


def test_each_reply_counts_its_tokens_vague_words_and_repeated_fourgrams(vlm):
    lengths = [len(vlm.answer_ids(text)) for text in TEXTS]
    assert counts(written(vlm, TEXTS)).T.tolist() == [lengths, [1, 0, 1], [0, 5, 0]]


def test_an_opening_is_worth_the_extra_length_of_its_replies_and_less_if_they_are_few():
    extra = extra_tokens([(1, *[0] * 29)] * 97 + [(2, *[0] * 9)] * 97 + [(3, *[0] * 39), (4,), ()])
    assert extra == pytest.approx({1: 9.7, 2: -9.7, 3: 5, 4: -4.75}, abs=0.01)
    assert extra_tokens([()]) == {}


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.floats(0.5, 4), st.sampled_from([-9.0, -1.0, 0.0, 2.0])), min_size=1, max_size=3))
def test_the_search_finds_the_zeros_of_lines_and_never_ends_worse_than_it_began(lines):
    (responses, first), enough = torch.tensor(lines).T, torch.tensor(0.1)
    found = closest_to_zero(lambda point: first - responses * point, first, enough)
    assert ((first - responses * found).abs() <= enough).all()
    assert not closest_to_zero(lambda point: first + responses * point, first, enough).any()


def test_the_gradient_of_vagueness_is_that_of_the_vague_replies_alone(vlm, profile, taught, edit_of):
    prompts, replies = [request.asked for request in taught[1].requests[:3]], written(vlm, TEXTS)
    gains, soft = profile.subspaces["grounded"], correction.SoftCounts(vlm, ())
    slope = gradients(vlm, prompts, replies, gains, edit_of)[list(correction.AIMS).index("vague")]

    def vague(by):
        edit = edit_of(gains._replace(changes=gains.changes + by * slope / slope.norm()))
        return sum(soft.vague(None, read_log_probs(vlm, prompts[i], replies[i].tokens, edit)) for i in (0, 2))

    assert float(vague(0.005) - vague(-0.005)) / 0.01 == pytest.approx(float(slope.norm()), rel=0.02)


@pytest.mark.parametrize("off", [(-60, 0, 0), (60, 0, 0), (0, 30, 0), (-60, 30, 200), (0, -5, -5)])
def test_each_total_that_is_off_is_brought_to_its_aim_and_the_others_stay(
    vlm, profile, taught, edit_of, monkeypatch, off
):
    """A random model's replies have no manner to correct, so the totals here are linear in the gains."""
    (calibration, lessons), gains = taught, profile.subspaces["grounded"]
    originals = lessons.read([request for request in lessons.requests if request.tokens == SHORT_TOKENS])
    before = counts(Generation.of(list(own.judged.tokens), vlm.tokenizer, ()) for own in originals).sum(0)
    aims = before * torch.tensor([aim.bound for aim in correction.AIMS.values()])
    slopes = 200 * torch.randn(3, *gains.changes.shape, generator=torch.Generator().manual_seed(0)) + 100

    def totals(own):
        return aims + torch.tensor(off) + (slopes * (own.changes - gains.changes)).flatten(1).sum(1)

    monkeypatch.setattr(calibration, "answers", lambda prompts, tokens, own: totals(own)[None])
    monkeypatch.setattr(correction, "counts", lambda given: given if torch.is_tensor(given) else counts(given))
    monkeypatch.setattr(correction, "gradients", lambda *unused: slopes)
    corrected = correct(calibration, lessons, gains, 1 + gains.changes.abs(), lambda own: own)
    if max(off[1:]) < 0:
        assert corrected is gains
    else:
        torch.testing.assert_close(totals(corrected), aims, atol=0.1, rtol=0)
