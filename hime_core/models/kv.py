"""A key-value cache that is allocated once, where transformers' default copies itself at every token."""

import copy
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

_ALIGNMENT = 16  # CUDA's attention would pad a mask of any other width, in every layer


class _ReservedLayer(DynamicLayer):
    stores: list[torch.Tensor]
    slots: torch.Tensor | None = None

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity + -capacity % _ALIGNMENT

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.slots is not None:
            keys, values = self.stores
            return keys.index_copy_(2, self.slots, key_states), values.index_copy_(2, self.slots, value_states)
        start = self.get_seq_length()
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            # Zeros, since a mask does not hide a NaN.
            self.stores = [s.new_zeros(*s.shape[:2], self._capacity, s.shape[3]) for s in (key_states, value_states)]
        end = start + key_states.shape[2]
        self.stores[0][:, :, start:end] = key_states
        self.stores[1][:, :, start:end] = value_states
        return self.fill_to(end)

    def fill_to(self, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys, self.values = (store[:, :, :length] for store in self.stores)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        length = self.get_seq_length()
        moved = (beam_idx != torch.arange(len(beam_idx), device=beam_idx.device)).nonzero()[:, 0]
        for store in self.stores:
            store[moved, :, :length] = store[beam_idx[moved], :, :length]


def reserved_cache(config: Any, capacity: int) -> DynamicCache:
    cache = DynamicCache(config=config)
    cache.layers = [_ReservedLayer(capacity) if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


def pinned_cache(cache: Any, slots: torch.Tensor) -> DynamicCache:
    """A view of a reserved cache that writes at `slots` and returns its whole store, whatever its length."""
    view = copy.copy(cache)
    view.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in view.layers:
        layer.slots = slots
    return view
