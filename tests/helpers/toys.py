"""A method, a decoder and a verifier as a contributor would add them."""

from dataclasses import dataclass

import torch

from hime_core.editing.edit import Subspace
from hime_core.editing.settings import Setting
from hime_core.judging.verdicts import Finding
from hime_core.methods.base import Method


class Mute(Method):
    """Turns down the first k outputs of the attention heads."""

    name, description, targets = "mute", "a toy", ("down",)

    def default(self, model):
        return Setting(method=self.name, k=4, layers=(0, model.depth), weighting="uniform", target="down")

    def fit(self, calibration):
        model = calibration.vlm.identity
        return {self.name: Subspace(torch.eye(8, model.width).repeat(model.depth, 1, 1), torch.ones(model.depth, 8))}

    def maps(self, setting):
        return {"o_proj": "input"}


@dataclass(frozen=True)
class Brief:
    """Stops after a few tokens."""

    tokens: int = 2

    def generate(self, vlm, prompts, edit, max_new_tokens, num_beams):
        return vlm.generate(vlm.encode_all(prompts), [edit], min(self.tokens, max_new_tokens), num_beams)


class Knowing:
    """A verifier that knows what is in every photo, and notes what it is asked."""

    digest = "knowing"

    def __init__(self, *present, unsure=()):
        self.known = dict.fromkeys(present, Finding("present", 0.9, "Seen."))
        self.known |= dict.fromkeys(unsure, Finding("unsure", 0.6, "Perhaps."))
        self.asked = []

    def verify(self, image, claims):
        self.asked += [claim.noun for claim in claims]
        absent = Finding("hallucinated", 0.1, "Not seen.")
        return [self.known.get(claim.noun) or self.known.get(claim.object, absent) for claim in claims]
