"""`vcd`, Visual Contrastive Decoding (Leng et al., 2024): lower what a noised photo also suggests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from hime_core.common.progress import portion
from hime_core.editing.edit import Edit
from hime_core.engine.arms import Traits
from hime_core.engine.values import Generation, PhotoPrompt
from hime_core.methods.decoders.contrast import implausible

if TYPE_CHECKING:
    from torch import Tensor

    from hime_core.engine.vlm import VLM

_STEPS, _LEAST_NOISE, _MOST_NOISE = 1000, 1e-5, 5e-3  # the authors' schedule, a sigmoid between these variances


@dataclass(frozen=True)
class Noise:
    """The forward process of diffusion up to `step`. A photo gets the same noise in any batch and any process."""

    step: int
    seed: int

    def __call__(self, pixels: "Tensor") -> "Tensor":
        import torch

        from hime_core.models.digests import tensor_digest

        variances = _LEAST_NOISE + (_MOST_NOISE - _LEAST_NOISE) * torch.linspace(-6, 6, _STEPS).sigmoid()
        kept = (1 - variances[: self.step + 1]).prod()
        generator = torch.Generator().manual_seed(int(tensor_digest(pixels)[-8:], 16) ^ self.seed)
        return kept.sqrt() * pixels + (1 - kept).sqrt() * torch.randn(pixels.shape, generator=generator)


@dataclass(frozen=True)
class Vcd:
    traits: ClassVar = Traits(
        "VCD",
        "lowers what the model would also say of a noised photo",
        alternatives=("alpha=0.5", "noise=999"),
    )

    alpha: Annotated[float, Field(ge=0, le=100)] = 1.0  # the weight of the contrast
    beta: Annotated[float, Field(ge=0, le=1)] = 0.1  # the plausibility cut
    noise: Annotated[int, Field(ge=0, lt=_STEPS)] = 500  # the step of diffusion
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    def generate(
        self, vlm: "VLM", prompts: Sequence[PhotoPrompt], edit: Edit | None, max_new_tokens: int, num_beams: int
    ) -> list[Generation]:
        """The noised photos are the second half of each batch, and write whatever the first half writes."""
        with portion(0.4):
            clear, noised = vlm.encode_all(prompts), vlm.encode_all(prompts, Noise(self.noise, self.seed))
        written = []
        for batch in vlm.batches_that_fit(clear, max_new_tokens, 2 * num_beams):
            with portion(0.6 * len(clear[batch]) / len(clear)):
                both = vlm.generate(clear[batch] + noised[batch], [edit], max_new_tokens, num_beams, adjust=self._mix)
            written += both[: len(both) // 2]
        return written

    def _mix(self, ids: "Tensor", scores: "Tensor") -> "Tensor":
        clear, noised = scores.chunk(2)
        contrast = (clear + self.alpha * (clear - noised)).masked_fill_(implausible(clear, self.beta), -float("inf"))
        return contrast.log_softmax(-1).repeat(2, 1)
