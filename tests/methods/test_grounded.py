"""`grounded` against finite differences: its edit must move the objective as its statistics predict."""

import math
from dataclasses import replace

import pytest
import torch
from PIL import Image

import hime_core as hime
from hime_core.analysis.object_mass import NEAR_MISS, PERSON_WEIGHT, WINDOW, ObjectTokens
from hime_core.editing.edit import Factors
from hime_core.engine.forcing import prefill, teacher_force
from hime_core.engine.hooks import applied
from hime_core.methods.grounded import STEP, fit
from hime_core.methods.grounded.statistics import VAGUE_WEIGHT, Statistics
from hime_core.objects.vocabulary import Vocabulary, coco_vocabulary


def caption_tokens(vlm, texts):
    return teacher_force(vlm, [vlm.encode(Image.new("RGB", (8, 8)))] * len(texts), texts)[:2]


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
    spellings = ObjectTokens(vlm, coco_vocabulary(), captions).spellings
    assert (tuple(vlm.answer_ids("traffic")) in spellings) == counts


def test_every_category_is_counted_by_whole_words_where_the_tokeniser_splits_it(vlm, samples):
    """Llama's spells "couch" and "cat" with the same "c"."""
    vocabulary = Vocabulary({"cgw": [], "cgwx": [], "czq": [], "dog": []})
    tokens, (c, g, w) = ObjectTokens(vlm, vocabulary, []), vlm.answer_ids("cgw")
    assert set(tokens.spellings.values()) == set(vocabulary.categories)
    absent = []
    for caption in ("a cgy a", "a cyy a"):
        ids, mask = caption_tokens(vlm, [caption])
        probs = torch.zeros(*ids.shape, len(vlm.tokenizer))
        probs[0, :, [c, g, w]] = torch.tensor([0.5, 0.4, 0.1])
        absent.append(float(tokens.mass(probs, ids, mask, samples[:1]).absent))
    assert absent == pytest.approx([math.log1p(0.5 * 0.4 * 0.1 / NEAR_MISS) / math.log1p(1 / NEAR_MISS), 0])


def test_a_token_of_a_letter_or_two_stands_for_no_object(vlm):
    assert len(spelt := vlm.answer_ids("sofa")) > 1
    assert (spelt[0],) not in ObjectTokens(vlm, coco_vocabulary(), ["a sofa"] * 9).spellings


def test_a_crowd_of_like_photos_counts_for_less(samples):
    labels = [{"sink"}] * 10 + [{"sink", "kite"}] * 10 + [{"car", "person"}] + [{"person"}] * 79
    weights = fit.photo_weights([replace(samples[0], objects=frozenset(names)) for names in labels])
    crowded = fit.SIMILARITY_LIMIT / ((10 + 10 / 2) / 100)
    assert [weights[index] for index in (0, 10, 20, 99)] == pytest.approx([crowded, crowded, 1, 1])


@pytest.mark.parametrize("weighting", ["his", "uniform"])
@pytest.mark.parametrize("rounds", [1, 2])
def test_a_small_step_lowers_the_objective_by_the_predicted_amount(vlm, profile, samples, weighting, rounds):
    queries, texts = [vlm.encode(sample.image) for sample in samples], [sample.truthful for sample in samples]
    tokens, weights = ObjectTokens(vlm, coco_vocabulary(), texts), [1.0, 0.25] * 4
    statistics, (ids, mask) = Statistics(vlm, coco_vocabulary(), texts), caption_tokens(vlm, texts)
    earlier = [profile.edit("grounded", strength=strength, layers=range(3)) for strength in (0, 1)][:rounds]
    for this, edit in zip(fit.ROUNDS, earlier, strict=False):
        for part in (slice(0, 3), slice(3, None)):
            statistics.add(queries[part], texts[part], samples[part], weights[part], range(len(texts[part])), edit)
        fitted = replace(profile, subspaces={"grounded": statistics.solve(*this)})
    step = fitted.edit("grounded", k=4, layers=range(3), strength=0.001, weighting=weighting)

    def objective(this, edit, factors):
        with applied(vlm.layers, [edit]):
            prefix = prefill(vlm, queries)
        with applied(vlm.layers, [replace(edit, factors=factors)]):
            probs = vlm.model.get_output_embeddings()(teacher_force(vlm, prefix, texts).hidden).softmax(-1)[
                :, :, tokens.watched
            ]
        h, t = (math.log(counts @ torch.tensor(weights)) for counts in tokens.objects(probs, ids, mask, samples))
        return h - this.recall_weight * t + VAGUE_WEIGHT * math.log(tokens.vague(probs, mask))

    drop = 0
    for this, edit in zip(fit.ROUNDS, earlier, strict=False):
        further = step.factors | {
            site: Factors(*map(torch.cat, zip(own[:2], step.factors[site][:2], strict=True)))
            for site, own in edit.factors.items()
            if site in step.factors
        }
        drop += this.weight * (objective(this, edit, edit.factors) - objective(this, edit, edit.factors | further))
    assert drop == pytest.approx(STEP * 0.001, rel=0.03)
    assert all(parameter.grad is None for parameter in vlm.model.parameters())


def test_the_second_round_reads_what_the_first_rounds_edit_writes(vlm, samples, monkeypatch):
    read, add = [], Statistics.add

    def spy(self, queries, captions, *rest):
        read.append((list(captions), rest[-1]))
        add(self, queries, captions, *rest)

    monkeypatch.setattr(Statistics, "add", spy)
    hime.fit(vlm, samples[:2])
    monkeypatch.setattr(fit, "ROUNDS", fit.ROUNDS[:1])
    first = hime.fit(vlm, samples[:2]).edit("grounded")
    (_, none), (captions, edit), _ = read
    assert (none, edit.digest) == (None, first.digest)
    assert captions == vlm.caption([sample.image for sample in samples[:2]], edit=first)
