"""A method and a decoder as a contributor would add them."""

from dataclasses import dataclass

import torch

from hime_core.editing.edit import Subspace
from hime_core.editing.settings import Setting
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
