"""What the unedited model makes of a claim: when it is asked about it, and when it reads its sentence."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hime_core.editing.provenance import Probe
from hime_core.objects.claims import Claim

if TYPE_CHECKING:
    import torch

    from hime_core.engine.asking import Interview

INSTRUCTION = "Answer yes or no."  # it comes first, so that all questions share its tokens


def question(claim: Claim) -> str:
    return f"Does this image contain {claim.indefinite}?"


def prompt(claim: Claim) -> str:
    return f"{INSTRUCTION} {question(claim)}"


def answers(interview: "Interview", claims: Sequence[Claim], probe: Probe | None = None) -> list[float]:
    """For each claim's question, the log-odds of "Yes", or else a probe's score."""
    if probe is None:
        return interview.yes_log_odds([prompt(claim) for claim in claims])
    return scores(question_states(interview, claims, probe.layers), probe)


def readings(interview: "Interview", claims: Sequence[Claim], probe: Probe) -> list[float]:
    return scores(sentence_states(interview, claims, probe.layers), probe) if claims else []


def question_states(interview: "Interview", claims: Sequence[Claim], layers: Sequence[int]) -> "torch.Tensor":
    return _scaled(interview.ask([prompt(claim) for claim in claims], layers))


def sentence_states(interview: "Interview", claims: Sequence[Claim], layers: Sequence[int]) -> "torch.Tensor":
    return _scaled(interview.read([claim.context for claim in claims], layers))


def scores(states: "torch.Tensor", probe: Probe) -> list[float]:
    """Higher for a true claim."""
    return (states @ states.new_tensor(probe.weights).flatten() + probe.bias).tolist()


def _scaled(outputs: "torch.Tensor") -> "torch.Tensor":
    """From (claims, layers, width) to what a probe reads, (claims, layers * width)."""
    return (outputs * outputs.square().mean(-1, keepdim=True).rsqrt()).flatten(1)
