"""The two cheap ways to a low hallucination score besides brevity: looping, and being vague."""

from collections import Counter
from itertools import pairwise

from hime_core.objects.english import plural

_VAGUE = "object item thing surface vehicle structure device element entity substance material appliance".split()
VAGUE_WORDS = frozenset({*_VAGUE, *map(plural, _VAGUE), "something", "stuff"})
HEDGES = frozenset("piece pieces kind sort type".split())  # before "of"


def ngrams(words: list[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[start : start + n]) for start in range(len(words) - n + 1))


def repeated_fourgrams(words: list[str]) -> tuple[int, int]:
    """How many 4-grams repeat an earlier one of the same caption, and how many there are."""
    grams = ngrams(words, 4)
    return grams.total() - len(grams), grams.total()


def vague_terms(words: list[str]) -> int:
    return sum(word in VAGUE_WORDS for word in words) + sum(a in HEDGES and b == "of" for a, b in pairwise(words))
