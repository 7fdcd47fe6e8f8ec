"""Finding a model's files, on disk or on the Hub, and telling one set of weights from another."""

import errno
import hashlib
import pickle
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import GatedRepoError, HFValidationError
from huggingface_hub.utils import httpx
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from hime_core.common.errors import HimeError, first_line
from hime_core.common.files import PathLike, usual_permissions
from hime_core.common.progress import Bar, announce
from hime_core.common.records import read_records

Weights = dict[str, torch.Tensor]

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_SHARDS = ["model*.safetensors", "pytorch_model*.bin"]  # the first kind that a checkpoint has
_NOT_COMPANIONS = (".", "consolidated", "rng_state", "optimizer", "scheduler", "scaler")  # Meta's, and a trainer's


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    revision: str | None

    @property
    def shards(self) -> list[Path]:
        return next(filter(None, (sorted(self.folder.glob(pattern)) for pattern in _SHARDS)), [])

    @property
    def companions(self) -> list[Path]:
        """Weights released apart from a plain language model's, as MiniGPT-4's are."""
        files = sorted(self.folder.glob("*.pth")) if self.config.get("model_type") == "llama" else []
        return [path for path in files if not path.name.startswith(_NOT_COMPANIONS)]

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_records(self.folder / "config.json")[0].value

    def weights(self) -> Weights:
        return {name: tensor for shard in self.shards for name, tensor in read_weights(shard).items()}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the first row of every tensor. It survives moving, resharding and quantised loading."""
        digests = {
            hashlib.sha256(tensor[:1].float().numpy().tobytes()).digest()
            for path in self.shards + self.companions
            for tensor in read_weights(path).values()
            if tensor.ndim
        }
        return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def read_weights(path: Path) -> Weights:
    """Mapped into memory, not read. Of torch's own format, only tensors are accepted: no code in it runs."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
        raise HimeError(f"{path} is damaged, or holds more than tensors ({first_line(error)})") from error
    return {name: value.detach() for name, value in stored.get("model", stored).items() if torch.is_tensor(value)}


def write_weights(weights: Weights, path: Path) -> None:
    if path.suffix == ".safetensors":
        with usual_permissions(path):
            save_file(weights, path, {"format": "pt"})
    else:
        torch.save(weights, path)


def find_checkpoint(model: PathLike) -> Checkpoint:
    """Resolve a folder or a Hub name, downloading what is missing."""
    name = str(model)
    if Path(name).expanduser().is_dir():
        folder = Path(name).expanduser().resolve()
        checkpoint = Checkpoint(str(folder), folder, None)
    else:
        for pattern in _SHARDS:
            folder = _download(name, [*_SMALL_FILES, pattern])
            if (checkpoint := Checkpoint(name, folder, folder.name)).shards:
                break
    if not (folder / "config.json").is_file() or not checkpoint.shards:
        raise HimeError(f"{name} is not a transformers checkpoint: it needs config.json and the weights.")
    return checkpoint


def _download(name: str, patterns: list[str]) -> Path:
    announce(f"Fetching {name}")
    try:
        return Path(
            huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=Bar)
        )
    except HFValidationError:
        raise HimeError(f"{name} is neither a folder nor a Hub name.") from None
    except GatedRepoError:
        raise HimeError(f"{name} is gated: accept its terms on the Hub, then run `hf auth login`.") from None
    except (OSError, httpx.HTTPError) as error:
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise
        raise HimeError(
            f"{name} is not a folder and could not be downloaded; check the name and the network ({first_line(error)})"
        ) from error
