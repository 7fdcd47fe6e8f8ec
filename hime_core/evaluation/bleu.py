"""BLEU as the paper's tables have it: one caption's mean of BLEU-1 to BLEU-4, as COCO's scorer computes each."""

import math
from functools import reduce
from operator import or_

from hime_core.objects.fluency import ngrams

# COCO's scorer adds these to every count, so that an order with no match gives a tiny score and not an error.
_TINY, _SMALL = 1e-15, 1e-9


def mean_bleu(words: list[str], references: list[list[str]]) -> float:
    closest = min((len(reference) for reference in references), key=lambda n: (abs(n - len(words)), n))
    brevity = math.exp(min(0.0, 1 - (closest + _SMALL) / (len(words) + _TINY)))
    product, scores = 1.0, []
    for order in range(1, 5):
        grams = ngrams(words, order)
        matched = grams & reduce(or_, (ngrams(reference, order) for reference in references))
        product *= (matched.total() + _TINY) / (grams.total() + _SMALL)
        scores.append(brevity * product ** (1 / order))
    return sum(scores) / 4
