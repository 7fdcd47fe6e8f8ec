"""The fit's last step: the edit writes its own short replies, and is corrected for what they lose.

The guards read the original's replies, and so miss what only shows in the edit's own, such as a terser manner.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from hime_core.analysis.calibration import Calibration
from hime_core.analysis.near_misses import Judged
from hime_core.analysis.soft_counts import PHRASES, SoftCounts
from hime_core.common import distributed
from hime_core.common.progress import Bar, portion
from hime_core.editing.edit import HeadGains
from hime_core.engine.values import Generation, PhotoPrompt
from hime_core.engine.vlm import VLM
from hime_core.methods.grounded.lessons import SHORT_TOKENS, Lessons, read_log_probs
from hime_core.methods.grounded.training import EditOf
from hime_core.objects import english
from hime_core.objects.fluency import repeated_fourgrams, vague_terms


class Aim(NamedTuple):
    """For the total of a count over the replies. Both numbers are multiples of the original's total."""

    bound: float
    tolerance: float
    may_be_lower: bool


AIMS = {"tokens": Aim(1.0, 0.03, False), "vague": Aim(0.7, 0.1, True), "repeated": Aim(0.8, 0.1, True)}
LEAST_TOLERANCE = 2  # of any total
MOST_REPLIES, GRADIENT_REPLIES, MOST_STEPS = 384, 64, 3
TOKENS_AN_ENDING = 20  # about what a reply loses by ending early
USUAL_REPLIES = 3  # an opening is assumed to have begun so many replies of the mean length
DAMPING = 0.3  # of the median curvature
LARGEST_CHANGE = 0.2  # of a gain's logarithm
RESPONSE_RANGE = 0.5, 4.0  # of a total's real change to the predicted one
CONSTANTS = {
    "aims": {name: list(aim) for name, aim in AIMS.items()},
    "correction": [LEAST_TOLERANCE, MOST_REPLIES, GRADIENT_REPLIES, MOST_STEPS, TOKENS_AN_ENDING, USUAL_REPLIES],
    "correction_step": [DAMPING, LARGEST_CHANGE, *RESPONSE_RANGE],
}


def correct(
    calibration: Calibration, lessons: Lessons, gains: HeadGains, curvature: torch.Tensor, edit_of: EditOf
) -> HeadGains:
    """`curvature` is how much each gain matters to the fit's loss. The correction falls on those that matter little."""
    vlm, requests = calibration.vlm, [r for r in lessons.requests if r.tokens == SHORT_TOKENS][:MOST_REPLIES]
    prompts, share = [request.asked for request in requests], 1 / (MOST_STEPS + 2)
    before = counts(Generation.of(list(own.judged.tokens), vlm.tokenizer, ()) for own in lessons.read(requests)).sum(0)
    bounds, tolerances, may_be_lower = map(torch.tensor, zip(*AIMS.values(), strict=True))
    enough = (tolerances * before).clamp(min=LEAST_TOLERANCE)

    def replies_under(own: HeadGains) -> list[Generation]:
        with portion(share):
            return calibration.answers(prompts, SHORT_TOKENS, edit_of(own))

    def gaps(replies: Sequence[Generation]) -> torch.Tensor:
        gap = bounds * before - counts(replies).sum(0)
        return torch.where(may_be_lower, gap.clamp(max=0), gap)

    if ((first := gaps(replies := replies_under(gains))).abs() <= enough).all():
        return gains
    with portion(share):
        slopes = gradients(vlm, prompts, replies, gains, edit_of).flatten(1)
    directions = slopes / (curvature + DAMPING * curvature[curvature > 0].median()).flatten()
    steps = torch.linalg.pinv((slopes @ directions.T).double(), hermitian=True).float() @ directions

    def moved(by: torch.Tensor) -> HeadGains:
        """Gains whose totals differ `by` so much, to first order."""
        change = (by @ steps).view_as(gains.changes)
        return gains._replace(changes=gains.changes + change * (LARGEST_CHANGE / change.abs().max()).clamp(max=1))

    return moved(closest_to_zero(lambda by: gaps(replies_under(moved(by))), first, enough))


def closest_to_zero(
    gaps: Callable[[torch.Tensor], torch.Tensor], first: torch.Tensor, enough: torch.Tensor
) -> torch.Tensor:
    """The secant method, for gaps that each fall about as fast as their own coordinate grows, and are `first` at 0.

    Returns the point whose worst gap is the smallest multiple of `enough`, which may be 0.
    """
    tried, response = [(torch.zeros_like(first), first)], torch.ones_like(first)
    for _ in range(MOST_STEPS):
        start, gap = tried[-1]
        step = gap / response
        tried.append((start + step, left := gaps(start + step)))
        if (left.abs() <= enough).all():
            break
        response = torch.where(step != 0, (gap - left) / step, response).clamp(*RESPONSE_RANGE)
    return min(tried, key=lambda pair: float((pair[1].abs() / enough).max()))[0]


def counts(replies: Iterable[Generation]) -> torch.Tensor:
    """As (replies, aims)."""
    read = ((reply, english.words(reply.text)) for reply in replies)
    return torch.tensor([[len(r.tokens), vague_terms(w), repeated_fourgrams(w)[0]] for r, w in read]).float()


def gradients(
    vlm: VLM, prompts: Sequence[PhotoPrompt], replies: Sequence[Generation], gains: HeadGains, edit_of: EditOf
) -> torch.Tensor:
    """Of a smooth form of each total, as (aims, gains). Each is estimated from a few replies that add to that total."""
    soft, extra = SoftCounts(vlm, ()), extra_tokens(reply.tokens for reply in replies)

    def tokens(judged: Judged, log_probs: torch.Tensor) -> torch.Tensor:
        opening = log_probs[0, list(extra)].exp() @ log_probs.new_tensor(list(extra.values()))
        return opening - TOKENS_AN_ENDING * soft.ending(judged, log_probs)

    smooth = [tokens, soft.vague, lambda *given: soft.repeated(*given) / len(PHRASES)]
    adding = [own.nonzero()[:, 0].tolist() for own in counts(replies).T]
    passes = sorted((index, aim) for aim, own in enumerate(adding) for index in own[:GRADIENT_REPLIES])
    changes, found = gains.changes.clone().requires_grad_(), torch.zeros(len(AIMS), *gains.changes.shape)
    for index, aim in Bar(distributed.shard(passes), desc="Correcting the gains"):
        with torch.enable_grad():
            reply, edit = replies[index].tokens, edit_of(gains._replace(changes=changes))
            count = smooth[aim](Judged(reply, [], {}), read_log_probs(vlm, prompts[index], reply, edit))
            with vlm.editing():
                found[aim] += max(1, len(adding[aim]) / GRADIENT_REPLIES) * torch.autograd.grad(count, changes)[0]
    distributed.all_reduce(found)
    return found


def extra_tokens(replies: Iterable[Sequence[int]]) -> dict[int, float]:
    """By first token, how much longer than the mean the replies are that begin with it."""
    lengths = defaultdict[int, list[int]](list)
    for reply in filter(None, replies):
        lengths[reply[0]].append(len(reply))
    mean = sum(map(sum, lengths.values())) / max(1, sum(map(len, lengths.values())))
    return {first: (sum(own) - mean * len(own)) / (len(own) + USUAL_REPLIES) for first, own in lengths.items()}
