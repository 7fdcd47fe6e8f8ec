"""Turning photos and prompts into a model's inputs, with image features in place of pixels."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import ModelOutput

from hime_core.defaults import MAX_PROMPT_CHARACTERS
from hime_core.errors import HimeError
from hime_core.models.features import FeatureCache, Features


@dataclass(frozen=True)
class Query:
    """One photo with one prompt, ready for the decoder."""

    tokens: dict[str, torch.Tensor]  # input_ids and whatever else has one value a token
    layout: dict[str, torch.Tensor]  # such as the image's grid
    features: Features

    def __len__(self) -> int:
        return len(self.tokens["input_ids"])


@dataclass
class _ImageOutput(ModelOutput):
    pooler_output: Any = None
    deepstack_features: Any = None


class Encoder:
    def __init__(self, model: Any, processor: Any, image_settings: dict[str, Any], model_key: str) -> None:
        self._model, self._processor, self._image_settings = model, processor, image_settings
        self._cache = FeatureCache(model_key)
        self._vision_inputs = set(inspect.signature(model.base_model.get_image_features).parameters)

    def encode(self, image: Image.Image, prompt: str, persist: bool) -> Query:
        self._check(prompt)
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
        text = self._processor.apply_chat_template([message], add_generation_prompt=True)
        bos = self._processor.tokenizer.bos_token
        try:
            inputs = self._processor(
                text=[text],
                images=[[image]],
                return_tensors="pt",
                add_special_tokens=not (bos and text.startswith(bos)),
                **self._image_settings,
            )
        except ValueError as error:
            raise HimeError(f"The model cannot take this {image.width} x {image.height} photo: {error}") from error
        pixels = {name: value for name, value in inputs.items() if name in self._vision_inputs}
        shape = inputs["input_ids"].shape
        return Query(
            tokens={name: value[0] for name, value in inputs.items() if name not in pixels and value.shape == shape},
            layout={name: value for name, value in pixels.items() if not name.startswith("pixel_")},
            features=self._cache.get(pixels, lambda: self._see(pixels), persist),
        )

    def collate(self, queries: Sequence[Query]) -> dict[str, Any]:
        """One left-padded batch on the model's device."""
        device, pad = self._model.device, self._processor.tokenizer.pad_token_id or 0
        inputs: dict[str, Any] = {
            name: pad_sequence(
                [query.tokens[name] for query in queries],
                batch_first=True,
                padding_value=pad if name == "input_ids" else 0,
                padding_side="left",
            ).to(device)
            for name in queries[0].tokens
        }
        inputs |= {name: torch.cat([query.layout[name] for query in queries]).to(device) for name in queries[0].layout}
        features = {name: [query.features[name].to(device) for query in queries] for name in queries[0].features}
        deep = [features[f"deep.{n}"] for n in range(len(features) - 1)]
        pooled = torch.cat(features["stacked"]) if "stacked" in features else features["pooled"]
        inputs["mm_encoder_outputs"] = {"image": _ImageOutput(pooled, deep or None)}
        return inputs

    def _check(self, prompt: str) -> None:
        if not prompt.strip():
            raise HimeError("The prompt is empty.")
        if len(prompt) > MAX_PROMPT_CHARACTERS:
            raise HimeError(f"The prompt has {len(prompt):,} characters; the limit is {MAX_PROMPT_CHARACTERS:,}.")
        for token in self._processor.tokenizer.added_tokens_decoder.values():
            if token.special and token.content in prompt:
                raise HimeError(f"The prompt contains {token.content}, which the model reserves; leave it out.")

    @torch.no_grad()
    def _see(self, pixels: dict[str, torch.Tensor]) -> Features:
        model = self._model
        moved = {
            name: value.to(model.device, model.dtype if value.is_floating_point() else value.dtype)
            for name, value in pixels.items()
        }
        output = model.base_model.get_image_features(**moved, return_dict=True)
        pooled = output.pooler_output
        features = {"stacked": pooled} if torch.is_tensor(pooled) else {"pooled": torch.cat(list(pooled))}
        for n, level in enumerate(getattr(output, "deepstack_features", None) or []):
            features[f"deep.{n}"] = torch.cat(list(level))
        return {name: tensor.cpu().contiguous() for name, tensor in features.items()}
