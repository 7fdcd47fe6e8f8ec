import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain import Plain
from scipy.optimize import minimize

import hime_core as hime
from hime_core.analysis.calibration import Calibration
from hime_core.editing.edit import HeadGains
from hime_core.methods.grounded import fit, statistics
from hime_core.methods.grounded.gradients import TracedReply, gain_shape
from hime_core.methods.grounded.statistics import COUNTS, LENGTHS, Statistics


def with_changes(profile, changes):
    return replace(profile, subspaces=profile.subspaces | {"grounded": HeadGains(changes, changes.norm(dim=1))})


def test_gradients_equal_finite_differences_of_the_plain_model(vlm, profile, tiny_folder, samples):
    sample, plain = samples[0], Plain(tiny_folder, vlm.identity.image_settings)
    start, step = 0.2 * torch.randn(2, *gain_shape(vlm), generator=torch.Generator().manual_seed(0))
    ids = vlm.answer_ids(sample.truthful)

    def log_likelihood(changes):
        dense = plain.edited(with_changes(profile, changes).edit())
        logits = dense.model(**dense.inputs(sample.image, sample.truthful)).logits[0, -len(ids) - 1 : -1]
        return logits.log_softmax(-1)[range(len(ids)), ids].sum().item()

    traced = TracedReply(vlm, vlm.encode(sample.image), ids, with_changes(profile, start).edit())
    objective = traced.log_probs[range(len(ids)), ids].sum()
    assert objective.item() == pytest.approx(log_likelihood(start), abs=1e-3)
    gradient = traced.gradient(objective)
    expected = (log_likelihood(start + 0.01 * step) - log_likelihood(start - 0.01 * step)) / 0.02
    assert gradient.sum(0) @ step.flatten() == pytest.approx(expected, rel=0.01)
    assert gradient[: traced.prompt_tokens].abs().sum() > 0, "the photo's tokens are scaled too"
    assert all(parameter.grad is None for parameter in vlm.model.parameters())


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.integers(0, 1000))
def test_the_step_solves_the_constrained_problem_as_a_general_solver_does(seed):
    torch.manual_seed(seed)
    sums, slopes = Statistics((2, 2, 6)), dict(zip(COUNTS, torch.randn(len(COUNTS), 24).double(), strict=True))
    for length in LENGTHS:
        for name, slope in slopes.items():
            sums.add_count(length, name, 3.0, 3.0 * slope)
    for _ in range(20):
        sums.add_sampled(torch.randn(30, 24), 10)
    fisher = sums.sums["fisher"] / (20 * 20)
    own = fisher.diagonal()
    metric = (fisher + (statistics.DAMPING * own.median() + statistics.OWN_DAMPING * own).diag()).numpy()
    slopes = {name: slope.numpy() for name, slope in slopes.items()}
    false = (slopes["false_listed"] + slopes["false_other"]) / 2
    rules = [{"type": "ineq", "fun": lambda x: statistics.KL - x @ metric @ x / 2}]
    rules += [{"type": "eq", "fun": lambda x, n=name: slopes[n] @ x} for name in statistics.HELD]
    rules += [
        {"type": "ineq", "fun": lambda x, n=name, m=margin: math.copysign(1, m) * (slopes[n] @ x + m * false @ x)}
        for name, margin in statistics.MARGINS.items()
    ]
    best = minimize(lambda x: false @ x, 0 * false, constraints=rules, method="SLSQP", tol=1e-12).x
    torch.testing.assert_close(sums.solve().changes.flatten(), torch.tensor(best).float(), atol=1e-3, rtol=0)


def test_a_model_that_denies_nothing_is_told_so(vlm, samples, monkeypatch):
    monkeypatch.setattr(hime.Checker, "ask", lambda self, image, claims: [0.99] * len(claims))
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
        torch.testing.assert_close(gains, whole.factors[site].gains ** (strength * chosen))
    assert profile.edit(k=32).label == whole.label


def test_the_second_round_reads_what_the_first_rounds_edit_writes(vlm, samples, monkeypatch):
    read, learn = [], fit._learn
    monkeypatch.setattr(fit, "_learn", lambda *given: read.append((given[2]["long"][1], given[3])) or learn(*given))
    hime.fit(vlm, samples[:2])
    first = hime.fit(vlm, samples[:1]).edit()
    (_, none), (caption, edit), _ = read
    assert (none.factors, edit.digest) == ({}, first.digest)
    assert caption.text == vlm.caption(samples[1].image, edit=first, max_new_tokens=fit.TOKENS["long"])


def test_a_fit_that_is_stopped_midway_goes_on_from_there_to_the_same_gains(
    vlm, profile, samples, tmp_path, monkeypatch
):
    numbers, learn = [], fit._learn

    def learning(*given):
        numbers.append(given[4])
        if numbers == list(range(7)):
            raise KeyboardInterrupt
        learn(*given)

    monkeypatch.setattr(fit, "_learn", learning)
    monkeypatch.setattr(fit, "_PHOTOS_A_SAVE", 2)
    with pytest.raises(KeyboardInterrupt):
        hime.fit(vlm, samples, work=tmp_path)
    monkeypatch.setattr(vlm, "answer", None)
    monkeypatch.delattr(Calibration, "measure_pairs")
    resumed = hime.fit(vlm, samples, work=tmp_path)
    assert numbers[7:] == [6, 7]
    torch.testing.assert_close(resumed.subspaces["grounded"], profile.subspaces["grounded"])
