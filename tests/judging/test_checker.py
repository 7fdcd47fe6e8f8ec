import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import expit, logit
from toys import Knowing

import hime_core as hime
from hime_core.common.files import ASSETS
from hime_core.editing.provenance import MarkCalibration, Probe, Probes
from hime_core.engine.asking import Interview
from hime_core.judging.checker import GREEN_FROM
from hime_core.judging.detection import Detection
from hime_core.judging.labels import Labels
from hime_core.judging.logistic import fit_logistic
from hime_core.judging.verdicts import mark
from hime_core.objects.claims import find_claims
from hime_core.workflows.calibrate_marks import from_answers

TEXT = "A dog sits by a lamp and two kites."


def test_the_confidence_is_the_calibrated_answer_to_the_question_in_the_reason(vlm, samples):
    photo, calibration = samples[0].image, MarkCalibration(slope=0.7, intercept=-0.2, claims=50)
    mentions = hime.check(hime.Checker(vlm, calibration, None), photo, TEXT).mentions
    questions = [f"Does this image contain {thing}?" for thing in ("a dog", "a lamp", "kites")]
    answers = Interview(vlm, photo).yes_log_odds([f"Answer yes or no. {question}" for question in questions])
    np.testing.assert_allclose([m.confidence for m in mentions], expit(0.7 * np.array(answers) - 0.2), atol=1e-3)
    for mention, question in zip(mentions, questions, strict=True):
        assert question in mention.reason
        assert "uncalibrated" not in mention.reason


def test_without_a_calibration_the_marks_say_so(vlm, samples):
    checker = hime.Checker(vlm, detector=None)
    assert "uncalibrated" in checker.description
    assert all("uncalibrated" in mention.reason for mention in hime.check(checker, samples[0].image, TEXT).mentions)


@pytest.mark.parametrize(("intercept", "verdict"), [(-3, "hallucinated"), (0.8, "unsure"), (3, "present")])
def test_doubt_lies_between_red_and_green(vlm, samples, intercept, verdict):
    checker = hime.Checker(vlm, MarkCalibration(slope=0, intercept=intercept, claims=50), None)
    assert hime.check(checker, samples[0].image, TEXT).named(verdict) == {"dog", "lamp", "kite"}


def test_the_detector_speaks_only_of_its_categories_and_is_loaded_only_for_doubt(vlm, samples):
    photo, doubtful = samples[0].image, MarkCalibration(slope=0, intercept=1.2, claims=50)
    seen = hime.check(hime.Checker(vlm, doubtful, Detection({"dog": 1.0, "kite": 0.0})), photo, TEXT)
    assert [mention.verdict for mention in seen.mentions] == ["present", "unsure", "hallucinated"]
    sure = MarkCalibration(slope=0, intercept=9, claims=50)
    assert len(hime.check(hime.Checker(vlm, sure, "no/such/folder"), photo, TEXT).named("present")) == 3
    assert hime.check(hime.Checker(vlm, doubtful, "no/such/folder"), photo, "A lamp.").named("unsure") == {"lamp"}


def test_probes_read_the_question_and_then_the_sentence_of_what_stays_in_doubt(vlm, samples):
    weights, claims = np.random.default_rng(0).normal(size=(2, 1, vlm.identity.width)) / 7, find_claims(TEXT)
    interview = Interview(vlm, samples[0].image)
    asked = interview.ask([f"Answer yes or no. Does this image contain {c.indefinite}?" for c in claims], [1])
    read = interview.read([claim.context for claim in claims], [0])
    answers, readings = (
        (states / np.sqrt((states**2).mean(1, keepdims=True))) @ w[0] + 0.5
        for states, w in zip((asked[:, 0].numpy(), read[:, 0].numpy()), weights, strict=True)
    )
    question, sentence = (Probe(layers=[n], weights=w.tolist(), bias=0.5) for n, w in zip((1, 0), weights, strict=True))
    intercept = logit(GREEN_FROM) - answers.max() + 0.01  # so that one claim is green at once
    probes = Probes(question=question, sentence=sentence, together=(2, 3, -1))
    checker = hime.Checker(vlm, MarkCalibration(slope=1, intercept=intercept, claims=50, probes=probes), None)
    findings, sure = checker.verify(samples[0].image, claims), answers == answers.max()
    expected = np.where(sure, answers + intercept, 2 * answers + 3 * readings - 1)
    np.testing.assert_allclose([finding.confidence for finding in findings], expit(expected), atol=1e-3)
    assert ["Reading the sentence" in finding.reason for finding in findings] == list(~sure)


def test_an_object_has_one_verdict_in_both_captions_and_is_there_if_any_wording_is():
    judge = Knowing("sofa")
    first, second = mark("photo", ["A couch, or rather a sofa, and a lamp.", "Two couches, lamps and a rug."], judge)
    assert judge.asked == ["couch", "sofa", "lamp", "rug"]
    assert first.named("present") == second.named("present") == {"couch"}
    assert second.named("hallucinated") == {"lamp", "rug"}


def test_labels_win_and_leave_the_rest_to_the_checker():
    judge = Knowing("kite", "lamp", "cat")
    (caption,) = mark("photo", [f"{TEXT} A cat."], Labels.of_sample(hime.Sample("photo", "1", {"dog"}, {"cat"}), judge))
    assert (caption.named("present"), caption.named("hallucinated")) == ({"dog", "lamp", "cat"}, {"kite"})
    assert judge.asked == ["lamp", "cat"]


def test_logistic_regression_finds_the_minimum_that_scipy_finds():
    rng = np.random.default_rng(0)
    x = rng.normal(3, 2, size=(200, 3))
    y = rng.random(200) < expit(x @ [1, -1, 0.2])

    def loss(w):
        return np.logaddexp(0, np.where(y, -1, 1) * (x @ w[:3] + w[3])).sum() + 2.5 * (w[:3] ** 2).sum()

    weights, intercept = fit_logistic(torch.tensor(x), torch.tensor(y), penalty=5)
    np.testing.assert_allclose([*weights, intercept], minimize(loss, np.zeros(4)).x, atol=1e-3)


def test_a_calibration_recovers_the_true_odds_or_is_refused():
    rng = np.random.default_rng(1)
    answers = rng.normal(0, 3, 4000)
    truths = (rng.random(4000) < expit(0.6 * answers + 1.5)).tolist()
    fitted = from_answers(answers.tolist(), truths)
    assert (fitted.slope, fitted.intercept) == pytest.approx((0.6, 1.5), abs=0.1)
    assert from_answers(answers[:12].tolist(), truths[:12]) is None
    assert from_answers((-answers).tolist(), truths) is None


@pytest.mark.real
def test_the_shipped_checker_tells_a_washing_machine_from_a_saucer():
    checker = hime.Checker(hime.load(), detector=None)
    text = "A cup and a spoon rest on a saucer. There is a washing machine and a curtain."
    caption = hime.check(checker, ASSETS / "examples" / "coffee.jpg", text)
    assert "uncalibrated" not in checker.description
    assert caption.named("present") == {"cup", "spoon", "saucer"}
    assert caption.named("hallucinated") == {"washing machine", "curtain"}
