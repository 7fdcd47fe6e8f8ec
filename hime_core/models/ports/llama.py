"""What the ports share: a Llama that takes images the way transformers' own vision-language models do.

The decoder's modules keep the names that they have in the released files, so exports fit the upstream code.
"""

import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import AutoTokenizer, BatchFeature, CLIPImageProcessor, LlamaConfig, LlamaForCausalLM, LlamaModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from hime_core.models.checkpoint import Checkpoint, Weights

IMAGE = "<image>"


class SeeingLlama(LlamaModel):
    """Image features take the place of placeholder tokens. `image_mask` marks them during a forward pass."""

    image_mask: torch.Tensor | None = None

    def see(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """(images, tokens, width)."""
        raise NotImplementedError

    def get_image_features(self, pixel_values: torch.Tensor, **kwargs: Any) -> Any:
        return BaseModelOutputWithPooling(pooler_output=list(self.see(pixel_values)))

    def forward(
        self,
        input_ids: torch.Tensor,
        pixel_values: torch.Tensor | None = None,
        mm_encoder_outputs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        images = (mm_encoder_outputs or {}).get("image")
        if images is None and pixel_values is not None:
            images = self.get_image_features(pixel_values)
        embeddings, self.image_mask = self.embed_tokens(input_ids), None
        if images is not None:
            self.image_mask = input_ids == self.config.image_token_id
            features = torch.cat(images.pooler_output).to(embeddings)
            embeddings = embeddings.masked_scatter(self.image_mask[..., None], features)
        return super().forward(**kwargs | {"inputs_embeds": embeddings})


class Port(LlamaForCausalLM):
    input_modalities = ("image", "text")
    family: ClassVar[str]
    body: ClassVar[type[SeeingLlama]]
    template: ClassVar[str]  # with IMAGE and {prompt}

    def __init__(self, config: Any) -> None:
        super(LlamaForCausalLM, self).__init__(config)
        self.model = self.body(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @staticmethod
    def recognises(checkpoint: Checkpoint) -> bool:
        raise NotImplementedError

    @staticmethod
    def translate(checkpoint: Checkpoint) -> tuple[dict[str, Any], Weights]:
        """What the config needs beside Llama's, `image_size` and `image_tokens` included, and the renamed weights."""
        raise NotImplementedError

    @classmethod
    def open(cls, checkpoint: Checkpoint, **options: Any) -> tuple[Any, "Processor"]:
        """`from_pretrained`'s result under `options`, and the processor."""
        extra, weights = cls.translate(checkpoint)
        llama = {key: value for key, value in checkpoint.config.items() if key not in ("model_type", "auto_map")}
        config = LlamaConfig(**llama | extra)
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, config=config, trust_remote_code=False)
        # Llama's vocabulary has no token to spare but <unk>, which therefore cannot also pad.
        tokenizer.pad_token = tokenizer.eos_token
        config.update({"image_token_id": tokenizer.unk_token_id, "pad_token_id": tokenizer.eos_token_id})
        size = {"height": config.image_size, "width": config.image_size}
        images = CLIPImageProcessor(size=size, do_center_crop=False)
        loaded = cls.from_pretrained(None, config=config, state_dict=weights, **options)
        return loaded, Processor(tokenizer, images, cls.template, config.image_tokens, checkpoint.folder)

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Any = None,
        pixel_values: torch.Tensor | None = None,
        mm_encoder_outputs: dict[str, Any] | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> Any:
        """`generate` reads from this signature what it may pass."""
        images = {"pixel_values": pixel_values, "mm_encoder_outputs": mm_encoder_outputs}
        return super().forward(
            input_ids, attention_mask, position_ids, cache, logits_to_keep=logits_to_keep, **images, **kwargs
        )


@dataclass
class Processor:
    """As upstream, the texts before and after the image are tokenised apart."""

    tokenizer: Any
    image_processor: Any
    chat_template: str
    image_tokens: int
    source: Path

    def apply_chat_template(self, messages: list[dict[str, Any]], add_generation_prompt: bool) -> str:
        return self.chat_template.format(prompt=messages[0]["content"][-1]["text"])

    def __call__(self, text: list[str], images: list[list[Any]], **kwargs: Any) -> Any:
        before, after = self.tokenizer(text[0].split(IMAGE, 1), add_special_tokens=False).input_ids
        placeholders = [self.tokenizer.unk_token_id] * self.image_tokens
        ids = torch.tensor([[self.tokenizer.bos_token_id, *before, *placeholders, *after]])
        pixels = self.image_processor(images[0], return_tensors="pt")
        return BatchFeature({"input_ids": ids, "attention_mask": torch.ones_like(ids), **pixels})

    def to_json_string(self) -> str:
        return self.image_processor.to_json_string()

    def save_pretrained(self, folder: Path) -> None:
        """The released files as they are, which is how the upstream code wants them."""
        for pattern in ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "preprocessor_config.json"):
            for path in self.source.glob(pattern):
                shutil.copyfile(path, folder / path.name)


def renamed(weights: Weights, rules: Mapping[str, str]) -> Weights:
    """`weights` with each regular expression of `rules` replaced in turn in the names."""
    for pattern, replacement in rules.items():
        weights = {re.sub(pattern, replacement, name): tensor for name, tensor in weights.items()}
    return weights
