import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hime_core.analysis.near_misses import Judged, NounJudge
from hime_core.analysis.soft_counts import NEAR_MISS, NEARLY_GREEDY, PHRASES, SoftCounts
from hime_core.data.datasets import Sample
from hime_core.engine.values import Generation

CONFIDENCES = {"dog": 0.95, "cat": 0.1, "lamp": 0.2, "curtain": 0.99, "kite": 0.1, "bed": 0.1}
LISTED = ["dog", "cat", "kite"]


def counted(vlm, text, chances, others=(), labels=None, worth=None):
    """`chances` is by the text before a place, and then by word. A word of the caption has it for each token."""
    caption, *others = (Generation.of(vlm.answer_ids(each), vlm.tokenizer, ()) for each in (text, *others))
    probs = torch.full((len(caption.tokens) + 1, len(vlm.tokenizer)), 1e-12)
    for before, words in chances.items():
        for word, chance in words.items():
            for step, token in enumerate(vlm.word_ids(word)):
                probs[len(vlm.answer_ids(before)) + step, token] = chance
    checker = SimpleNamespace(ask=lambda _, claims, known: [known.get(c.noun, CONFIDENCES[c.object]) for c in claims])
    counts, judge = SoftCounts(vlm, LISTED, worth), NounJudge(vlm, checker, [caption, *others], LISTED)
    judged = judge(Sample(None, "1", labels), caption, probs.log(), {})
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
    assert (count("true_listed"), count("false_listed")) == (soft(0.5), soft(1 - 0.8 * 0.6))
    assert count("true_other") == count("false_other") == 0
    labelled = counted(vlm, "a dog and a cat and a cat", chances, labels=frozenset({"cat"}))
    assert (labelled("true_listed"), labelled("false_listed")) == (soft(1 - 0.8 * 0.6), soft(0.5))


def test_listed_objects_count_once_a_caption_and_other_nouns_once_a_place(vlm):
    chances = {"a": {"cat": 0.2, "kite": 0.3}, "a dog and a": {"cat": 0.4}}
    assert counted(vlm, "a dog and a dog", chances)("false_listed") == pytest.approx(
        soft(1 - 0.8 * 0.6).expected + soft(0.3).expected
    )
    chances = {"a": {"bed": 0.2}, "a dog and a": {"bed": 0.2}}
    assert counted(vlm, "a dog and a dog", chances)("false_other") / 2 == soft(0.2)


def test_near_misses_count_only_where_a_new_noun_is_likely(vlm):
    assert counted(vlm, "a dog", {"a": {"dog": 0.5, "cat": 0.01}})("false_listed") == soft(0.01)
    assert counted(vlm, "a big dog", {"a": {"cat": 0.05}})("false_listed") == 0


def test_a_noun_counts_as_named_again_only_after_its_mention_and_where_a_new_noun_may_come(vlm):
    chances = {"a": {"dog": 0.5, "cat": 0.3}, "a dog": {"dog": 0.9}, "a dog and a": {"cat": 0.4, "dog": 0.2}}
    assert counted(vlm, "a dog and a cat", chances)("renamed") == soft(0.2)


def test_a_true_object_counts_by_its_worth(vlm):
    assert counted(vlm, "a dog", {"a": {"dog": 0.5}}, worth={"dog": 3})("true_listed") / 3 == soft(0.5)


def test_a_noun_of_several_tokens_counts_whole_and_needs_no_list(vlm):
    lamp, curtain = (len(vlm.word_ids(word)) for word in ("lamp", "curtain"))
    assert min(lamp, curtain) > 1
    count = counted(vlm, "a lamp and a curtain", {"a": {"lamp": 0.8}, "a lamp and a": {"curtain": 0.9}})
    assert (count("false_other"), count("true_other")) == (soft(0.8**lamp), soft(0.9**curtain))


def test_a_near_miss_is_no_claim_in_a_denial_or_if_it_mostly_opens_longer_words(vlm):
    assert counted(vlm, "The image shows no dog", {"The image shows no": {"cat": 0.4}})("false_listed") == 0
    assert counted(vlm, "a dog", {"a": {"kite": 0.4}})("false_listed") == soft(0.4)
    assert counted(vlm, "a dog", {"a": {"kite": 0.4}}, ["a kitesurfer"])("false_listed") == 0


def test_vague_words_count_by_their_chances_at_a_low_temperature(vlm):
    probs = torch.zeros(1, len(vlm.tokenizer))
    for word, chance in {"dog": 0.4, "thing": 0.4, "object": 0.2}.items():
        probs[0, vlm.word_ids(word)] = chance
    likely, unlikely = 0.4 ** (1 / NEARLY_GREEDY), 0.2 ** (1 / NEARLY_GREEDY)
    expected = (likely + unlikely) / (2 * likely + unlikely)
    assert SoftCounts(vlm, LISTED).vague(Judged((), [], {}), probs.log()) == pytest.approx(expected, abs=1e-4)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.integers(0, 2), max_size=20).map(tuple))
def test_a_model_that_is_sure_of_its_caption_counts_the_phrases_that_it_repeats(vlm, tokens):
    sure = torch.nn.functional.one_hot(torch.tensor([*tokens, 0]), 3).log()
    phrases = [tokens[start : start + length] for length in PHRASES for start in range(len(tokens) - length + 1)]
    assert SoftCounts(vlm, LISTED).repeated(Judged(tokens, [], {}), sure) == len(phrases) - len(set(phrases))
