import math
from types import SimpleNamespace

import pytest
import torch

from hime_core.analysis.soft_counts import NEAR_MISS, WINDOW, SoftCounts
from hime_core.data.datasets import Sample
from hime_core.engine.values import Generation

CONFIDENCES = {"dog": 0.95, "cat": 0.1, "lamp": 0.2, "curtain": 0.99, "kite": 0.1}


def counted(vlm, text, chances, others=(), labels=None):
    """`chances` is by the text before a place, and then by word. A word of the caption has it for each token."""
    caption, *others = (Generation.of(vlm.answer_ids(each), vlm.tokenizer, ()) for each in (text, *others))
    probs = torch.full((len(caption.tokens) + 1, len(vlm.tokenizer)), 1e-12)
    for before, words in chances.items():
        for word, chance in words.items():
            for step, token in enumerate(vlm.word_ids(word)):
                probs[len(vlm.answer_ids(before)) + step, token] = chance
    checker = SimpleNamespace(ask=lambda photo, claims: [CONFIDENCES[claim.object] for claim in claims])
    counts = SoftCounts(vlm, checker, [caption, *others], ["dog", "cat", "kite"])
    judged = counts.judge(Sample(None, "1", labels), caption, probs.log(), {})
    return lambda name: getattr(counts, name)(judged, probs.log()).item()


def soft(chance):
    return pytest.approx(math.log(1 + chance / NEAR_MISS) / math.log(1 + 1 / NEAR_MISS), abs=1e-5)


def test_an_object_counts_by_its_chances_until_it_is_first_named(vlm):
    chances = {
        "a": {"dog": 0.5, "cat": 0.2},
        "a dog and a": {"cat": 0.4, "dog": 0.3},
        "a dog and a cat and a": {"cat": 1},
    }
    count = counted(vlm, "a dog and a cat and a cat", chances)
    assert (count("true_listed"), count("false_listed")) == (soft(0.5), soft(0.6))
    assert count("true_other") == count("false_other") == 0
    labelled = counted(vlm, "a dog and a cat and a cat", chances, labels=frozenset({"cat"}))
    assert (labelled("true_listed"), labelled("false_listed")) == (soft(0.6), soft(0.5))


def test_a_late_mention_counts_apart_from_an_early_near_miss(vlm):
    before = "a dog" + " and" * WINDOW + " a"
    assert counted(vlm, f"{before} cat", {"a": {"cat": 0.3}, before: {"cat": 0.3}})("false_listed") / 2 == soft(0.3)


def test_a_noun_of_several_tokens_counts_whole_and_needs_no_list(vlm):
    lamp, curtain = (len(vlm.word_ids(word)) for word in ("lamp", "curtain"))
    assert min(lamp, curtain) > 1
    count = counted(vlm, "a lamp and a curtain", {"a": {"lamp": 0.8}, "a lamp and a": {"curtain": 0.9}})
    assert (count("false_other"), count("true_other")) == (soft(0.8**lamp), soft(0.9**curtain))


def test_a_near_miss_is_no_claim_in_a_denial_or_if_it_mostly_opens_longer_words(vlm):
    assert counted(vlm, "The image shows no dog", {"The image shows no": {"cat": 0.4}})("false_listed") == 0
    assert counted(vlm, "a dog", {"a": {"kite": 0.4}})("false_listed") == soft(0.4)
    assert counted(vlm, "a dog", {"a": {"kite": 0.4}}, ["a kitesurfer"])("false_listed") == 0


def test_vague_words_and_repeats_count_by_their_chances(vlm):
    assert counted(vlm, "a dog", {"a": {"dog": 0.5, "thing": 0.2, "object": 0.1}})("vague") == pytest.approx(0.3)
    chances = {"a": {"dog": 1}, "a dog": {"and": 1}, "a dog and": {"a": 1}, "a dog and a cat": {"yes": 1}}
    chances["a dog and a"] = {"dog": 0.3, "cat": 0.6}  # sharpened, these are 0.2 and 0.8
    assert vlm.answer_ids("a dog and a")[0] == vlm.answer_ids("a dog and a")[-1]
    assert counted(vlm, "a dog and a cat", chances)("repeated") == pytest.approx(1 + 0.2 * (1 + 3), abs=1e-4)
