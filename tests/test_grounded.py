"""`grounded` against finite differences: its edit must move the objective as its statistics predict."""

import math
from dataclasses import replace

import pytest
import torch

import hime_core as hime
from hime_core.editing import grounded
from hime_core.editing.edit import Factors, applied
from hime_core.editing.object_mass import NEAR_MISS, PERSON_WEIGHT, WINDOW, ObjectTokens
from hime_core.editing.profile import GROUNDED_STEP
from hime_core.models.forcing import caption_tokens, prefill
from hime_core.objects.vocabulary import coco_vocabulary


def test_mass_is_sorted_into_absent_present_and_vague(vlm, samples):
    sample = replace(samples[0], objects=frozenset({"dog", "person"}), unsure=frozenset({"cat"}))
    ids, mask = caption_tokens(vlm, ["a a a dog" + " a" * WINDOW])
    assert ids.shape[1] == WINDOW + 4
    probs = torch.zeros(*ids.shape, len(vlm.tokenizer))
    for word, probability in {"dog": 0.1, "person": 0.02, "cat": 0.3, "kite": 0.005, "object": 0.01}.items():
        probs[0, :, vlm.answer_ids(word)] = probability

    def count(*windows):
        return sum(math.log(1 + mass / NEAR_MISS) / math.log(1 + 1 / NEAR_MISS) for mass in windows)

    mass = ObjectTokens(vlm, coco_vocabulary(), []).mass(probs, ids, mask, [sample])
    present = count(3 * 0.1) + PERSON_WEIGHT * count(WINDOW * 0.02, 4 * 0.02)  # the dog, until it is named
    expected = [count(WINDOW * 0.005, 4 * 0.005), present, (WINDOW + 4) * 0.01]
    assert [float(value) for value in mass] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("others", "counts"), [(2, True), (3, False)])
def test_a_word_stands_for_the_object_whose_name_it_mostly_opens(vlm, others, counts):
    captions = ["a traffic light"] * 3 + ["a traffic jam"] * others
    watched = ObjectTokens(vlm, coco_vocabulary(), captions).watched.tolist()
    assert (vlm.answer_ids("a traffic")[len(vlm.answer_ids("a"))] in watched) == counts


def test_a_crowd_of_like_photos_counts_for_less(samples):
    labels = [{"sink"}] * 10 + [{"sink", "kite"}] * 10 + [{"car", "person"}] + [{"person"}] * 79
    weights = grounded.photo_weights([replace(samples[0], objects=frozenset(names)) for names in labels])
    crowded = grounded.CROWD / ((10 + 10 / 2) / 100)
    assert [weights[index] for index in (0, 10, 20, 99)] == pytest.approx([crowded, crowded, 1, 1])


@pytest.mark.parametrize("weighting", ["his", "uniform"])
@pytest.mark.parametrize("rounds", [1, 2])
def test_a_small_step_lowers_the_objective_by_the_predicted_amount(vlm, profile, samples, weighting, rounds):
    queries, texts = [vlm.encode(sample.image) for sample in samples], [sample.truthful for sample in samples]
    tokens, weights = ObjectTokens(vlm, coco_vocabulary(), texts), [1.0, 0.25] * 4
    statistics, (ids, mask) = grounded.Statistics(vlm, coco_vocabulary(), texts), caption_tokens(vlm, texts)
    earlier = [profile.edit("grounded", strength=strength, layers=range(3)) for strength in (0, 1)][:rounds]
    for this, edit in zip(grounded.ROUNDS, earlier, strict=False):
        for part in (slice(0, 3), slice(3, None)):
            statistics.add(queries[part], texts[part], samples[part], weights[part], range(len(texts[part])), edit)
        fitted = replace(profile, subspaces={"grounded": statistics.solve(this)})
    step = fitted.edit("grounded", k=4, layers=range(3), strength=0.001, weighting=weighting)

    def objective(this, edit, factors):
        with applied(vlm.layers, [edit]):
            prefix = prefill(vlm, queries)
        with applied(vlm.layers, [replace(edit, factors=factors)]):
            probs = vlm.model.get_output_embeddings()(prefix.follow(ids, mask)).softmax(-1)[:, :, tokens.watched]
        h, t = (math.log(counts @ torch.tensor(weights)) for counts in tokens.objects(probs, ids, mask, samples))
        return h - this.price * t + grounded.VAGUE * math.log(tokens.vague(probs, mask))

    drop = 0
    for this, edit in zip(grounded.ROUNDS, earlier, strict=False):
        further = step.factors | {
            site: Factors(*map(torch.cat, zip(own, step.factors[site], strict=True)))
            for site, own in edit.factors.items()
            if site in step.factors
        }
        drop += this.weight * (objective(this, edit, edit.factors) - objective(this, edit, edit.factors | further))
    assert drop == pytest.approx(GROUNDED_STEP * 0.001, rel=0.03)
    assert all(parameter.grad is None for parameter in vlm.model.parameters())


def test_the_second_round_reads_what_the_first_rounds_edit_writes(vlm, samples, monkeypatch):
    read, add = [], grounded.Statistics.add

    def spy(self, queries, captions, *rest):
        read.append((list(captions), rest[-1]))
        add(self, queries, captions, *rest)

    monkeypatch.setattr(grounded.Statistics, "add", spy)
    hime.fit(vlm, samples[:2])
    monkeypatch.setattr(grounded, "ROUNDS", grounded.ROUNDS[:1])
    first = hime.fit(vlm, samples[:2]).edit("grounded")
    (_, none), (captions, edit), _ = read
    assert (none, edit.digest) == (None, first.digest)
    assert captions == vlm.caption([sample.image for sample in samples[:2]], edit=first)
