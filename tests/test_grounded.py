"""`grounded` against finite differences: its edit must move the objective as its statistics predict."""

import math
from dataclasses import replace

import pytest
import torch

from hime_core.editing import grounded
from hime_core.editing.edit import applied
from hime_core.editing.object_mass import PERSON_WEIGHT, REPEAT_WEIGHT, ObjectTokens
from hime_core.editing.profile import GROUNDED_STEP
from hime_core.models.forcing import caption_tokens, prefill
from hime_core.objects.vocabulary import coco_vocabulary


def test_mass_is_sorted_into_absent_present_and_vague(vlm, samples):
    sample = replace(samples[0], objects=frozenset({"dog", "person"}), unsure=frozenset({"cat"}))
    ids, mask = caption_tokens(vlm, ["a dog"])
    probs = torch.zeros(1, 2, len(vlm.tokenizer))
    for word, probability in {"dog": 0.1, "person": 0.2, "cat": 0.3, "kite": 0.05, "object": 0.01}.items():
        probs[0, :, vlm.answer_ids(word)] = probability
    mass = ObjectTokens(vlm, coco_vocabulary()).mass(probs, ids, mask, [sample])
    expected = [2 * 0.05, 0.1 + 0.1 * REPEAT_WEIGHT + 2 * 0.2 * PERSON_WEIGHT, 2 * 0.01]
    assert [float(value) for value in mass] == pytest.approx(expected)


@pytest.mark.parametrize("weighting", ["his", "uniform"])
def test_a_small_step_lowers_the_objective_by_the_predicted_amount(vlm, profile, samples, weighting):
    queries, texts = [vlm.encode(sample.image) for sample in samples], [sample.truthful for sample in samples]
    statistics = grounded.Statistics(vlm, coco_vocabulary())
    for part in (slice(0, 3), slice(3, None)):
        statistics.add(queries[part], texts[part], samples[part], seeds=[1, 2])
    fitted = replace(profile, subspaces={"grounded": statistics.solve()})
    prefix, (ids, mask) = prefill(vlm, queries), caption_tokens(vlm, texts)

    def objective(edit):
        with applied(vlm.layers, [edit]):
            probs = vlm.model.get_output_embeddings()(prefix.follow(ids, mask)).softmax(-1)
        h, t, v = map(math.log, ObjectTokens(vlm, coco_vocabulary()).mass(probs, ids, mask, samples))
        return h - grounded.PRESENT * t + grounded.VAGUE * v

    edit = fitted.edit("grounded", k=4, layers=range(3), strength=0.001, weighting=weighting)
    assert objective(None) - objective(edit) == pytest.approx(GROUNDED_STEP * 0.001, rel=0.03)
    assert all(parameter.grad is None for parameter in vlm.model.parameters())
