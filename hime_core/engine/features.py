"""A bounded cache of image features, so that the vision tower sees each photo once."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from cachetools import LRUCache
from safetensors import SafetensorError
from safetensors.torch import load, save

from hime_core.common.files import cache_folder, staged
from hime_core.common.keys import work_key
from hime_core.models.digests import Weights, tensor_digest

Features = dict[str, torch.Tensor]

MEMORY_BYTES = 512 * 2**20
DISK_BYTES = 4 * 2**30


def _size(features: Features) -> int:
    return sum(tensor.nbytes for tensor in features.values())


class FeatureCache:
    """Keyed by the processed pixels, which reflect the photo and the image settings, and by the model."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self._model_key = weights, ""
        self._memory: LRUCache[str, Features] = LRUCache(MEMORY_BYTES, getsizeof=_size)
        self._lock = threading.Lock()
        self._written = DISK_BYTES  # so that the first write prunes
        self.folder = cache_folder() / "features"

    def follow_weights(self) -> None:
        """Call this before the disk is used. A lone photo never is on disk, and so does not wait for the digest."""
        digest = self._weights.digest
        with self._lock:
            if self._model_key not in ("", digest):
                self._memory.clear()
            self._model_key = digest

    def forget(self) -> None:
        with self._lock:
            self._memory.clear()

    def key(self, pixels: Mapping[str, torch.Tensor]) -> str:
        return work_key(**{name: tensor_digest(tensor) for name, tensor in pixels.items()})

    def _path(self, key: str) -> Path:
        return self.folder / work_key(model=self._model_key, pixels=key)

    def get(self, key: str, persist: bool) -> Features | None:
        """Only `persist` reaches the disk: datasets ask for it, and a visitor's upload never does."""
        with self._lock:
            features = self._memory.get(key)
        if features is None and persist:
            with suppress(OSError, SafetensorError):
                features = load(self._path(key).read_bytes())
        return features and self.put(key, features)

    def persist(self, key: str, features: Features) -> None:
        with suppress(OSError):  # a full or read-only disk costs time, never the result
            with staged(self._path(key), self.folder / ".drafts") as draft:
                draft.write_bytes(save(features))
            with self._lock:
                self._written += _size(features)
                if self._written > DISK_BYTES // 16:
                    self._prune()

    def put(self, key: str, features: Features) -> Features:
        with self._lock:
            return self._memory.setdefault(key, features) if _size(features) <= MEMORY_BYTES else features

    def _prune(self) -> None:
        self._written = kept = 0
        for path in sorted(self.folder.glob("[0-9a-f]" * 24 + "*"), key=lambda path: -path.stat().st_mtime):
            kept += path.stat().st_size
            if kept > DISK_BYTES:
                path.unlink()
