"""Opening every photo before a long run, so that a broken one is reported at once and stops nothing later."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from hime_core.common.errors import HimeError, log
from hime_core.common.keys import file_digest
from hime_core.common.progress import batches
from hime_core.data.datasets import Sample
from hime_core.data.images import THREADS, perceptual_hash


class PhotoHashes(NamedTuple):
    digest: str
    sketch: str


class CheckedPhotos(NamedTuple):
    readable: dict[Path, PhotoHashes]
    problems: list[str]  # one for each other photo, naming it

    def keep(self, samples: Sequence[Sample]) -> list[Sample]:
        return [sample for sample in samples if sample.image in self.readable]


def check_photos(photos: Iterable[Path]) -> CheckedPhotos:
    found: dict[Path, PhotoHashes | str] = {}
    with ThreadPoolExecutor(THREADS) as pool:
        for batch in batches(list(dict.fromkeys(photos)), 64, "Checking photos", share=0):
            found |= zip(batch, pool.map(lambda path: _examine(path, file_digest(path)), batch), strict=True)
    problems = [result for result in found.values() if isinstance(result, str)]
    if problems and len(problems) == len(found):
        raise HimeError(f"None of the {len(found)} photos can be read: {problems[0]}")
    return CheckedPhotos({path: result for path, result in found.items() if isinstance(result, PhotoHashes)}, problems)


@lru_cache(maxsize=2**16)  # a job's steps each check their photos
def _examine(path: Path, digest: str) -> PhotoHashes | str:
    try:
        return PhotoHashes(digest, perceptual_hash(path))
    except HimeError as error:
        log.warning("Left out: %s", error)
        return str(error)
