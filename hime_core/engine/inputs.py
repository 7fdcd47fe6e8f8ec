"""Turning photos and prompts into a model's inputs, with image features in place of pixels."""

import inspect
import os
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import ModelOutput

from hime_core.common.defaults import MAX_PROMPT_TOKENS
from hime_core.common.errors import HimeError
from hime_core.common.keys import file_digest
from hime_core.common.progress import heartbeat, slices
from hime_core.data.datasets import Sample
from hime_core.data.images import THREADS, ImageLike, load_image
from hime_core.engine.features import FeatureCache, Features
from hime_core.engine.values import PhotoPrompt, check_prompt
from hime_core.models.digests import Weights

_PHOTOS_A_GPU_BATCH = 16

Turn = Callable[[], AbstractContextManager[None]]
type Distort = Callable[[torch.Tensor], torch.Tensor] | None  # changes processed pixels; equal ones must do so alike


def prompts_for(samples: Iterable[Sample], prompt: str) -> list[PhotoPrompt]:
    return [PhotoPrompt(sample.image, prompt, not sample.private) for sample in samples]


@dataclass(frozen=True)
class Query:
    """One photo with one prompt, ready for the decoder."""

    tokens: dict[str, torch.Tensor]  # input_ids and whatever else has one value a token
    layout: dict[str, torch.Tensor]  # such as the image's grid
    features: Features

    def __len__(self) -> int:
        return len(self.tokens["input_ids"])

    def followed_by(self, reply: Sequence[int]) -> "Query":
        """With the first tokens of the reply. They are text, as the prompt's last token is."""
        tokens = {name: torch.cat([values, values[-1:].expand(len(reply))]) for name, values in self.tokens.items()}
        tokens["input_ids"][len(self) :] = torch.tensor(reply, dtype=torch.long)
        return Query(tokens, self.layout, self.features)

    def part(self, span: slice) -> "Query":
        return Query({name: values[span] for name, values in self.tokens.items()}, self.layout, self.features)


@dataclass
class _ImageOutput(ModelOutput):
    pooler_output: Any = None
    deepstack_features: Any = None


class _Prepared(NamedTuple):
    tokens: dict[str, torch.Tensor]
    layout: dict[str, torch.Tensor]
    key: str  # in the feature cache
    pixels: dict[str, torch.Tensor]
    features: Features | None


class Encoder:
    def __init__(self, model: Any, processor: Any, image_settings: dict[str, Any], weights: Weights) -> None:
        self._model, self._processor, self._image_settings = model, processor, image_settings
        self._cache = FeatureCache(weights)
        self._vision_inputs = set(inspect.signature(model.base_model.get_image_features).parameters)
        self._files: LRUCache[tuple[str, str, Distort], _Prepared] = LRUCache(4096)  # without pixels
        self._lock = threading.Lock()

    def encode(self, prompts: Sequence[PhotoPrompt], turn: Turn, distort: Distort = None) -> Generator[Query]:
        """`turn` gives this thread the model. While a GPU works, threads open the next photos and store the last."""
        on_gpu = self._model.device.type == "cuda"
        batches = slices(prompts, _PHOTOS_A_GPU_BATCH if on_gpu else 1)
        storing: list[Future[None]] = []
        if any(one.persist for one in prompts):
            with turn():
                self._cache.follow_weights()
        with ThreadPoolExecutor(THREADS) as pool:
            spread: Any = pool.map if on_gpu and len(prompts) > 1 else map
            prepare = partial(self._prepare, distort=distort)
            coming = spread(prepare, batches[0]) if batches else ()
            for batch, following in zip(batches, [*batches[1:], ()], strict=False):
                prepared: list[_Prepared] = list(coming)
                found, new = self._features(prepared, turn)
                kept = {p.key for p, one in zip(prepared, batch, strict=True) if one.persist}
                storing += [pool.submit(self._cache.persist, key, found[key]) for key in new & kept]
                coming = spread(prepare, following)
                yield from (Query(p.tokens, p.layout, found[p.key]) for p in prepared)
        for stored in storing:
            stored.result()

    def forget(self) -> None:
        """Empty the caches in memory, so that each photo is new again."""
        self._cache.forget()

    def _features(self, prepared: list[_Prepared], turn: Turn) -> tuple[dict[str, Features], set[str]]:
        """Every photo's features by key, and the keys that were not in the cache."""
        found = {p.key: features for p in prepared if (features := p.features or self._cache.get(p.key, False))}
        if unseen := {p.key: p for p in prepared if p.key not in found}:
            heartbeat()
            with turn():
                found |= {
                    key: self._cache.put(key, new) for key, new in self._run_vision_tower(unseen.values()).items()
                }
        return found, set(unseen)

    def _prepare(self, asked: PhotoPrompt, distort: Distort) -> _Prepared:
        image, prompt, persist = asked
        path = Path(image) if isinstance(image, str | os.PathLike) else None
        name = (file_digest(path), prompt, distort) if path and path.is_file() else None
        with self._lock:
            known = name and self._files.get(name)
        if known and (features := self._cache.get(known.key, persist)):
            return known._replace(features=features)
        prepared = self._process(image, prompt, distort)
        if name:
            with self._lock:
                self._files[name] = prepared._replace(pixels={})
        return prepared._replace(features=self._cache.get(prepared.key, persist))

    def _process(self, source: ImageLike, prompt: str, distort: Distort = None) -> _Prepared:
        self._check(prompt)
        image, text = load_image(source), self._chat(prompt)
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
        if distort:
            pixels["pixel_values"] = distort(pixels["pixel_values"])
        shape = inputs["input_ids"].shape
        return _Prepared(
            tokens={name: value[0] for name, value in inputs.items() if name not in pixels and value.shape == shape},
            layout={name: value for name, value in pixels.items() if not name.startswith("pixel_")},
            key=self._cache.key(pixels),
            pixels=pixels,
            features=None,
        )

    def _chat(self, prompt: str) -> str:
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
        return self._processor.apply_chat_template([message], add_generation_prompt=True)

    def text_ids(self, prompt: str) -> list[int]:
        """A prompt's tokens without opening a photo, which has one placeholder here. They end as its query's do."""
        return self._processor.tokenizer(self._chat(prompt), add_special_tokens=False).input_ids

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
        check_prompt(prompt)
        for token in self._processor.tokenizer.added_tokens_decoder.values():
            if token.special and token.content in prompt:
                raise HimeError(f"The prompt contains {token.content}, which the model reserves; leave it out.")
        if (tokens := len(self._processor.tokenizer.tokenize(prompt))) > MAX_PROMPT_TOKENS:
            raise HimeError(f"The prompt has {tokens:,} tokens; the limit is {MAX_PROMPT_TOKENS:,}.")

    @torch.no_grad()
    def _run_vision_tower(self, photos: Iterable[_Prepared]) -> dict[str, Features]:
        """Photos of one layout pass together, and each has an equal share of the output."""
        model, seen = self._model, {}
        alike: dict[str, list[_Prepared]] = {}
        for photo in photos:
            form = [photo.layout[n].tolist() if n in photo.layout else value.shape for n, value in photo.pixels.items()]
            alike.setdefault(repr(form), []).append(photo)
        for group in alike.values():
            pixels = {name: torch.cat([p.pixels[name].to(model.device) for p in group]) for name in group[0].pixels}
            cast = {
                name: value.to(model.dtype) if value.is_floating_point() else value for name, value in pixels.items()
            }
            output = model.base_model.get_image_features(**cast, return_dict=True)
            pooled = output.pooler_output
            features = {"stacked": pooled} if torch.is_tensor(pooled) else {"pooled": torch.cat(list(pooled))}
            for n, level in enumerate(getattr(output, "deepstack_features", None) or []):
                features[f"deep.{n}"] = torch.cat(list(level))
            for index, photo in enumerate(group):
                shares = {name: tensor.chunk(len(group))[index] for name, tensor in features.items()}
                seen[photo.key] = {name: share.to("cpu", copy=True).contiguous() for name, share in shares.items()}
        return seen
