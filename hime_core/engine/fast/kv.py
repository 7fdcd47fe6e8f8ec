"""A key-value cache that is allocated once, where transformers' default copies itself at every token."""

import copy
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

_ALIGNMENT = 16  # CUDA's attention would pad a mask of any other width, in every layer


class _ReservedLayer(DynamicLayer):
    stores: list[torch.Tensor]
    slots: torch.Tensor | None = None

    def __init__(self, prompt: int, capacity: int) -> None:
        super().__init__()
        self._prompt, self._capacity = prompt, capacity + -capacity % _ALIGNMENT

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.slots is not None:
            keys, values = self.stores
            return keys.index_copy_(2, self.slots, key_states), values.index_copy_(2, self.slots, value_states)
        start = self.get_seq_length()
        if not self.is_initialized:
            self.reserve(len(key_states), key_states, value_states)
        end = start + key_states.shape[2]
        if end > self._capacity:
            self._capacity *= -(-end // self._capacity)
            self.stores = [pad(store, (0, 0, 0, self._capacity - store.shape[2])) for store in self.stores]
        self.stores[0][:, :, start:end] = key_states
        self.stores[1][:, :, start:end] = value_states
        return self.fill_to(end)

    def reserve(self, rows: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.lazy_initialization(keys, values)
        # Zeros, since a mask does not hide a NaN.
        self.stores = [like.new_zeros(rows, like.shape[1], self._capacity, like.shape[3]) for like in (keys, values)]

    def fill_to(self, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys, self.values = (store[:, :, :length] for store in self.stores)
        return self.keys, self.values

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.stores = [store[indices] for store in self.stores]
        self.fill_to(self.get_seq_length())

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        written = slice(self._prompt, self.get_seq_length())  # a row's beams all have its prompt
        moved = (beam_idx != torch.arange(len(beam_idx), device=beam_idx.device)).nonzero()[:, 0]
        for store in self.stores:
            store[moved, :, written] = store[beam_idx[moved], :, written]


def reserved_cache(config: Any, prompt: int, new_tokens: int) -> DynamicCache:
    cache = DynamicCache(config=config)
    cache.layers = [
        _ReservedLayer(prompt, prompt + new_tokens) if type(layer) is DynamicLayer else layer for layer in cache.layers
    ]
    return cache


def place(cache: Any, read: Any, sources: dict[int, int], rows: int, length: int) -> None:
    """Into a reserved cache of `rows` left-padded rows of `length` tokens, copy each row's source row of `read`.

    Layers that `read` passed over keep what they have.
    """
    targets, origins = torch.tensor(list(sources.items()), device=read.layers[-1].keys.device).T
    for layer, part in zip(cache.layers, read.layers, strict=True):
        if not layer.is_initialized:
            layer.reserve(rows, part.keys, part.values)
        keys, values = layer.fill_to(length)
        if part.is_initialized:
            keys[targets, :, -part.keys.shape[2] :] = part.keys[origins]
            values[targets, :, -part.keys.shape[2] :] = part.values[origins]


def pinned_cache(cache: Any, slots: torch.Tensor) -> DynamicCache:
    """A view of a reserved cache that writes at `slots` and returns its whole store, whatever its length."""
    view = _shallow_copy(cache)
    for layer in view.layers:
        layer.slots = slots
    return view


def cache_of_rows(cache: Any, chosen: torch.Tensor) -> DynamicCache:
    """A copy of some rows of a reserved cache, which itself stays as it is."""
    part = _shallow_copy(cache)
    part.batch_select_indices(chosen)
    return part


def _shallow_copy(cache: Any) -> Any:
    view = copy.copy(cache)
    view.layers = [copy.copy(layer) for layer in cache.layers]
    return view
