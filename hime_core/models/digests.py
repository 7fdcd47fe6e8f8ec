"""Describing a loaded model exactly, for the keys of saved work. Where its files lie is no part of that."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from hime_core.common.keys import work_key
from hime_core.models.storage import MappedPages, NarrowEmbedding, NarrowLinear


class Weights:
    """Stands in a key for a model's configuration and every one of its weights, as they are in memory."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._known: tuple[object, str] = None, ""

    @property
    def digest(self) -> str:
        tensors = dict(self._model.named_parameters()) | dict(self._model.named_buffers())
        state = [(tensor.data_ptr(), tensor._version) for tensor in tensors.values()]  # a caller may change weights
        if self._known[0] != state:
            stored = {name: value for name, value in self._model.state_dict().items() if torch.is_tensor(value)}
            narrow = {
                m.weight.data_ptr() for m in self._model.modules() if isinstance(m, NarrowLinear | NarrowEmbedding)
            }
            pages = MappedPages()

            def as_computed(tensor: torch.Tensor) -> str:
                digest = tensor_digest(tensor.float() if tensor.data_ptr() in narrow else tensor)
                pages.release([tensor] if tensor.data_ptr() in narrow else [])
                return digest

            with ThreadPoolExecutor(torch.get_num_threads() if self._model.device.type == "cpu" else 1) as pool:
                digests = dict(zip(stored, pool.map(as_computed, stored.values()), strict=True))
            self._known = state, work_key(weights=digests, config=options(self._model.config))
        return self._known[1]


def tensor_digest(tensor: torch.Tensor) -> str:
    data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return f"{tensor.dtype}{list(tensor.shape)}{hashlib.sha256(data).hexdigest()}"


def options(config: Any) -> dict[str, Any]:
    """A transformers configuration, without its notes on where it was read and by which version."""

    def kept(table: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in table.items() if name[:1] != "_" and name != "transformers_version"}

    return json.loads(config.to_json_string(), object_hook=kept)


def tokenizer_digest(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) if backend else {"vocabulary": tokenizer.get_vocab()}
    rules |= {"padding": None, "truncation": None}  # each call sets these anew
    return work_key(rules=rules, special=tokenizer.special_tokens_map)
