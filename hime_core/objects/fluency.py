"""The two cheap ways to a low hallucination score besides brevity: looping, and being vague."""

from collections import Counter
from itertools import pairwise

from hime_core.objects.english import WORD, plural

_VAGUE = "object item thing surface vehicle structure device element entity substance material appliance".split()
VAGUE_WORDS = frozenset({*_VAGUE, *map(plural, _VAGUE), "something", "stuff"})
HEDGES = frozenset("piece pieces kind sort type".split())  # before "of"


def ngrams(words: list[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[start : start + n]) for start in range(len(words) - n + 1))


def repeated_fourgrams(words: list[str]) -> tuple[int, int]:
    """How many 4-grams repeat an earlier one of the same caption, and how many there are."""
    grams = ngrams(words, 4)
    return grams.total() - len(grams), grams.total()


def without_loops(text: str) -> str:
    """`text` with a full stop in place of each stretch of 4-grams that repeat earlier ones."""
    words, seen, kept, end = list(WORD.finditer(text)), set(), [], 0
    for start in range(len(words) - 3):
        if (gram := tuple(word[0].lower() for word in words[start : start + 4])) in seen:
            kept.append(text[end : words[start].start()])
            end = words[start + 3].end()
        seen.add(gram)
    return ". ".join(filter(None, [*kept, text[end:]]))


def vague_terms(words: list[str]) -> int:
    return sum(word in VAGUE_WORDS for word in words) + sum(a in HEDGES and b == "of" for a, b in pairwise(words))
