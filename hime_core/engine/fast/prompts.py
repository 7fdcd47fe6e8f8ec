"""Prefilling a batch's prompts: each photo once, however many questions, beams or edits follow it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from hime_core.common.progress import slices
from hime_core.engine.fast.kv import place, reserved_cache
from hime_core.engine.fast.overriding import overridden
from hime_core.engine.inputs import Encoder, Query
from hime_core.models.families import positions

_CPU_TOKENS = 512  # read at once; the activations of more fall out of the processor's cache


class Prompts:
    """One batch's prompts. No edit that they are read under may change the first `unedited` layers, which run once."""

    def __init__(
        self, model: Any, encoder: Encoder, queries: Sequence[Query], new_tokens: int, beams: int, unedited: int = 0
    ) -> None:
        self.queries, self.new_tokens, self.beams = queries, new_tokens, beams
        self._model, self._encoder, self._unedited = model, encoder, unedited
        self._cache = reserved_cache(model.config, 0, 0)
        self._entering: dict[int, torch.Tensor] = {}  # by chunk, what the first edited layer is given

    def without_prefill(self) -> dict[str, Any]:
        """Inputs for `generate`, which then runs the prompts itself."""
        cache = reserved_cache(self._model.config, max(map(len, self.queries)), self.new_tokens)
        return {**self._encoder.collate(self.queries), "cache": cache}

    def prefill(self) -> dict[str, Any]:
        """Inputs for `generate` with the prompts' heads in the cache, under the edit that is now applied."""
        model, collate, beams = self._model, self._encoder.collate, self.beams
        if len(self.queries) == beams == 1 or any(self._cache.is_sliding):  # a window would count the padding
            return self.without_prefill()
        keys, heads, tails = self._split()
        head, joined = collate([heads[key] for key in keys]), collate(tails)
        joined |= {name: torch.cat([head[name], joined[name]], dim=1) for name in self.queries[0].tokens}
        if not self._entering:
            self._cache = reserved_cache(model.config, joined["input_ids"].shape[1], self.new_tokens)
        length, rows = head["input_ids"].shape[1], len(keys) * beams
        size = max(1, _CPU_TOKENS // length) if model.device.type == "cpu" else len(heads)
        for index, chunk in enumerate(slices(list(heads), size)):
            inputs = collate([heads[key] for key in chunk])
            with self._unedited_once(index):
                read = model.base_model(**inputs, position_ids=positions(model, inputs), use_cache=True).cache
            sources = {row: chunk.index(key) for row in range(rows) if (key := keys[row // beams]) in chunk}
            place(self._cache, read, sources, rows, length)
        return {
            "input_ids": joined["input_ids"],
            "attention_mask": joined["attention_mask"],
            "position_ids": positions(model, joined),
            "cache": self._cache,
        }

    def _split(self) -> tuple[list[object], dict[object, Query], list[Query]]:
        """Each row's key, each key's head, and each row's tail. The cut is after the photo if rows share one."""
        image_token = getattr(self._model.config, "image_token_id", None)
        shared = image_token is not None and len({id(query.features) for query in self.queries}) < len(self.queries)
        heads: dict[object, Query] = {}
        keys: list[object] = []
        tails = []
        for query in self.queries:
            ids = query.tokens["input_ids"].tolist()
            cut = len(ids) - (ids[::-1].index(image_token) if shared else 1)
            keys.append((id(query.features), *ids[:cut]))
            heads[keys[-1]] = query.part(slice(cut))
            tails.append(query.part(slice(cut, None)))
        return keys, heads, tails

    @contextmanager
    def _unedited_once(self, chunk: int) -> Iterator[None]:
        """After a chunk's first reading, the unedited layers are passed over: their keys are still in the cache."""
        layers = self._model.get_decoder().layers

        def enter(module: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
            return self._entering.setdefault(chunk, args[0]), *args[1:]

        with ExitStack() as undo:
            for layer in layers[: self._unedited] if chunk in self._entering else ():
                undo.enter_context(overridden(layer, lambda hidden, *args, **kwargs: hidden))
            if self._unedited:
                undo.enter_context(layers[self._unedited].register_forward_pre_hook(enter))
            yield
