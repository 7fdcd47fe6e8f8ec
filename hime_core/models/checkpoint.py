"""Finding a model's files, on disk or on the Hub, and telling one set of weights from another."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError
from safetensors import SafetensorError, safe_open

from hime_core.errors import HimeError, first_line
from hime_core.files import PathLike
from hime_core.progress import Bar, announce

_WANTED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    revision: str | None

    @property
    def shards(self) -> list[Path]:
        return sorted(self.folder.glob("model*.safetensors"))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the first row of every tensor. It survives moving, resharding and quantised loading."""
        digests = set()
        for shard in self.shards:
            try:
                with safe_open(shard, "pt") as file:
                    for key in file.keys():  # noqa: SIM118 (not a dict)
                        tensor = file.get_slice(key)
                        if tensor.get_shape():
                            digests.add(hashlib.sha256(tensor[:1].float().numpy().tobytes()).digest())
            except SafetensorError as error:
                raise HimeError(f"{shard} is damaged ({first_line(error)}); download it again.") from error
        return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def find_checkpoint(model: PathLike) -> Checkpoint:
    """Resolve a folder or a Hub name, downloading what is missing."""
    name = str(model)
    if Path(name).expanduser().is_dir():
        folder = Path(name).expanduser().resolve()
        checkpoint = Checkpoint(str(folder), folder, None)
    else:
        folder = _download(name)
        checkpoint = Checkpoint(name, folder, folder.name)
    if not (folder / "config.json").is_file() or not checkpoint.shards:
        raise HimeError(f"{name} is not a transformers checkpoint: it needs config.json and weights as safetensors.")
    return checkpoint


def _download(name: str) -> Path:
    announce(f"Fetching {name}")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, allow_patterns=_WANTED, ignore_patterns=["*/*", "consolidated*"], tqdm_class=Bar
            )
        )
    except HFValidationError:
        raise HimeError(f"{name} is neither a folder nor a Hub name.") from None
    except GatedRepoError:
        raise HimeError(f"{name} is gated: accept its terms on the Hub, then run `hf auth login`.") from None
    except OSError as error:
        raise HimeError(
            f"{name} is not a folder and could not be downloaded; check the name and the network ({first_line(error)})"
        ) from error
