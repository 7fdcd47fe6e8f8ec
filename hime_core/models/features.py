"""A bounded cache of image features, so that the vision tower sees each photo once."""

import hashlib
import os
import threading
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import platformdirs
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from hime_core.files import staged

Features = dict[str, torch.Tensor]

MEMORY_BYTES = 512 * 2**20
DISK_BYTES = 4 * 2**30


def _size(features: Features) -> int:
    return sum(tensor.nbytes for tensor in features.values())


class FeatureCache:
    """Keyed by the processed pixels, which reflect the photo and the image settings, and by the model."""

    def __init__(self, model_key: str) -> None:
        self._model_key = model_key
        self._memory: OrderedDict[str, Features] = OrderedDict()
        self._in_memory, self._lock = 0, threading.Lock()
        self._written = DISK_BYTES  # so that the first write prunes
        self.folder = Path(os.environ.get("HIME_CACHE") or platformdirs.user_cache_path("hime")) / "features"

    def key(self, pixels: Mapping[str, torch.Tensor]) -> str:
        digest = hashlib.sha256(self._model_key.encode())
        for name, tensor in sorted(pixels.items()):
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:32]

    def get(self, key: str, persist: bool) -> Features | None:
        """Only `persist` reaches the disk: datasets ask for it, and a visitor's upload never does."""
        features = self._memory.get(key)
        if features is None and persist:
            with suppress(OSError, SafetensorError):
                features = load((self.folder / key).read_bytes())
        return features and self.put(key, features)

    def persist(self, key: str, features: Features) -> None:
        with suppress(OSError):  # a full or read-only disk costs time, never the result
            with staged(self.folder / key) as draft:
                draft.write_bytes(save(features))
            with self._lock:
                self._written += _size(features)
                if self._written > DISK_BYTES // 16:
                    self._prune()

    def put(self, key: str, features: Features) -> Features:
        with self._lock:
            if key not in self._memory:
                self._memory[key] = features
                self._in_memory += _size(features)
            self._memory.move_to_end(key)
            while self._in_memory > MEMORY_BYTES and len(self._memory) > 1:
                self._in_memory -= _size(self._memory.popitem(last=False)[1])
            return self._memory[key]

    def _prune(self) -> None:
        self._written = kept = 0
        for path in sorted(self.folder.glob("[!.]*"), key=lambda path: -path.stat().st_mtime):
            kept += path.stat().st_size
            if kept > DISK_BYTES:
                path.unlink()
