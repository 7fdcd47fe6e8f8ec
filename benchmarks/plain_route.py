"""The baseline: HIME on transformers alone, the way Nullu's code goes about it."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image

from hime_core import VLM, Edit, Sample, load
from hime_core.editing.edit import Gains
from hime_core.engine.hooks import linear_map
from hime_core.engine.values import Decoding
from hime_core.models.loading import load_model


def load_plain(model: str, dtype: torch.dtype | None = None) -> VLM:
    """The model on the plain engine, with its weights converted to the dtype that it computes in."""
    with patch.dict(os.environ, HIME_FAST="0"):
        return load(model, dtype=dtype)


class PlainRoute:
    """The same model, dtype and image settings as `vlm`, with a second copy of the weights for the edit."""

    def __init__(self, vlm: VLM, decoding: Decoding) -> None:
        self.decoding = decoding
        self.original = load_model(vlm.name, vlm.quantize, vlm.device, vlm.model.dtype, narrow=False)[0]
        self.edited = copy.deepcopy(self.original)
        self._processor, self._image_settings = vlm.processor, vlm.identity.image_settings

    def _inputs(self, photo: Path, caption: str = "") -> Any:
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": self.decoding.prompt}]}
        text = self._processor.apply_chat_template([message], add_generation_prompt=True) + caption
        images = [[Image.open(photo).convert("RGB")]]
        inputs = self._processor(text=[text], images=images, return_tensors="pt", **self._image_settings)
        return inputs.to(self.original.device, self.original.dtype)

    def caption(self, model: Any, photo: Path) -> str:
        inputs = self._inputs(photo)
        _, tokens, beams = self.decoding
        ids = model.generate(**inputs, max_new_tokens=tokens, num_beams=beams, do_sample=False)
        return self._processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()

    def both(self, photo: Path) -> list[str]:
        return [self.caption(model, photo) for model in (self.original, self.edited)]

    @torch.no_grad()
    def apply(self, edit: Edit) -> None:
        """Rewrite the copy's weights."""
        decoder = self.edited.get_decoder()
        decoder.load_state_dict(self.original.get_decoder().state_dict())
        for site, operator in edit.factors.items():
            weight = linear_map(decoder.layers, site)[1].weight
            if isinstance(operator, Gains):
                gains = operator.gains.to(weight.device)
                dense = gains.repeat_interleave(weight.shape[operator.side == "input"] // len(gains)).diag()
            else:
                dense = (torch.eye(operator.read.shape[1]) - operator.write.T @ operator.read).to(weight.device)
            weight.copy_(weight.float() @ dense if operator.side == "input" else dense @ weight.float())

    @torch.no_grad()
    def fit(self, samples: Sequence[Sample]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """One forward pass a caption with `output_attentions`, then a full SVD a layer."""
        self.edited.set_attn_implementation({"text_config": "eager"})
        counts, features = [], []
        for sample in samples:
            for text in (sample.truthful, sample.hallucinated):
                inputs = self._inputs(sample.image, f" {text}")
                output = self.edited(**inputs, output_attentions=True, output_hidden_states=True)
                maps = [attention[0].float().mean(0) for attention in output.attentions]
                counts.append(torch.stack([attention.histc(100, 0, 1) for attention in maps]))
                states = zip(maps, output.hidden_states[1:], strict=True)
                features.append(torch.stack([attention.mean(0) @ hidden[0].float() for attention, hidden in states]))
        self.edited.set_attn_implementation({"text_config": "sdpa"})
        p, q = (torch.nn.functional.normalize(torch.stack(counts[n::2]).sum(0) + 1, p=1) for n in (0, 1))
        differences = torch.stack(features[0::2], 1) - torch.stack(features[1::2], 1)
        return (p * (p / q).log()).sum(1), [torch.linalg.svd(matrix).Vh for matrix in differences]
