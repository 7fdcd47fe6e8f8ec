"""The keys of saved work. Work is reused only under the digest of everything that determines it."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

from pydantic import BaseModel


def work_key(**inputs: Any) -> str:
    """A digest of named inputs, which is the same in every process.

    An input is JSON, a set, a dataclass or a pydantic model. A path stands for its file's bytes, and an object that has
    a `digest`, such as a model, a vocabulary or an edit, stands for that.
    """
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=_plain).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    """Equal only for byte-for-byte copies."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump()
    if hasattr(value, "digest"):
        return value.digest
    if isinstance(value, Path):
        return file_digest(value)
    if isinstance(value, Set):
        return sorted(value)
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}
    raise TypeError(f"{type(value).__name__} cannot be part of a key.")
