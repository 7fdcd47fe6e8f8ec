"""Opening what visitors upload. A session holds only paths; what is read from them is cached for all together."""

import shutil
import threading
from pathlib import Path

from cachetools import LRUCache, cached
from PIL import Image

from hime_core.common.errors import HimeError
from hime_core.data.images import load_image
from hime_core.editing.provenance import ModelIdentity
from hime_core.evaluation.results import Results
from hime_core.profile import Profile, read_provenance

# On a shared app. JSON takes many times its size once it is parsed.
SHARED_JSON_MB = 4
SHARED_ARMS, SHARED_METRICS = 64, 32

_PICTURES = 8  # of at most 16 MB each
_PROFILE_BYTES = 256 * 2**20


@cached(LRUCache(_PICTURES), lock=threading.Lock())
def open_photo(path: str) -> Image.Image:
    """Gradio names an upload's folder after its bytes, so a path always means the same photo."""
    return load_image(_still_there(Path(path)))


@cached(LRUCache(_PROFILE_BYTES, getsizeof=lambda profile: profile.nbytes), lock=threading.Lock())
def open_profile(path: Path) -> Profile:
    """A visitor's profile, from a file that never changes."""
    return Profile.load(path)


def check_profile(path: Path, model: ModelIdentity, shared: bool) -> None:
    """Refuse a profile for another model, or of other shapes, before any of its tensors is read."""
    if shared:
        with _still_there(path).open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")  # as every safetensors file begins
        if header_bytes < path.stat().st_size:  # anything else is no safetensors file, and is refused as such
            require_small(header_bytes, f"The description in {path.name}")
    read_provenance(path).model.require_same(model)


def open_scores(path: Path, shared: bool) -> Results:
    if shared:
        require_small(_still_there(path).stat().st_size, path.name)
    results = Results.load(path)
    if shared and (len(results.arms) > SHARED_ARMS or len(results.metrics) > SHARED_METRICS):
        raise HimeError(f"This shared app shows runs of at most {SHARED_ARMS} settings and {SHARED_METRICS} scores.")
    return results


def require_small(json_bytes: int, name: str) -> None:
    if json_bytes > SHARED_JSON_MB * 10**6:
        raise HimeError(f"{name} is over this shared app's limit of {SHARED_JSON_MB} MB; run it on your own machine.")


def _still_there(path: Path) -> Path:
    if not path.exists():
        raise HimeError(f"{path.name} is gone, since uploads are deleted after an hour; upload it again.")
    return path


def copy_by_name(photos: list[Path], folder: Path) -> None:
    """Uploads arrive without their folders, so a file that lists them is matched by their names."""
    for photo in photos:
        if (folder / photo.name).exists():
            raise HimeError(f"Two photos are both called {photo.name}; rename one.")
        shutil.copyfile(_still_there(photo), folder / photo.name)
