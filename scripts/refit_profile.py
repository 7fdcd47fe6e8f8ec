"""Refit `grounded` in a shipped profile, keep the rest of it, and store it small.

Run `python -m scripts.refit_profile CALIBRATE MORE TUNE WORK --model MODEL`. It resumes, and takes `torchrun`.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import typer

import hime_core as hime
from hime_core.analysis.calibration import Calibration
from hime_core.common import defaults, distributed
from hime_core.data.photo_checks import check_photos
from hime_core.editing.edit import Fitted, Subspace
from hime_core.methods import METHODS
from hime_core.methods.grounded import Grounded
from hime_core.objects.vocabulary import coco_vocabulary
from hime_core.profile import shipped_profiles
from hime_core.workflows.fit import recorded_photos, with_method
from hime_core.workflows.trials import LONG_TOKENS

_RANK_OF_LATER_STYLES = 12


def small(profile: hime.Profile) -> hime.Profile:
    """With directions in 16 bits, and fewer of them for all but the first pair style."""
    later = {name for method in METHODS.values() for name in method.stored_names(profile.pair_styles[1:])}

    def shrunk(name: str, fitted: Fitted) -> Fitted:
        if not isinstance(fitted, Subspace):
            return fitted
        rank = _RANK_OF_LATER_STYLES if name in later else None
        return Subspace(fitted.read[:, :rank].half(), fitted.values[:, :rank])

    return replace(profile, subspaces={name: shrunk(name, fitted) for name, fitted in profile.subspaces.items()})


def without_unguarded_winners(profile: hime.Profile) -> hime.Profile:
    """A setting that was chosen on short captions alone has not faced the guards, and so must not be the default."""
    for tuned in profile.provenance.tuned.values():
        if tuned.measured.tokens < LONG_TOKENS:
            profile = profile.with_tuned(tuned.model_copy(update={"beats_original": False}))
    return profile


def main(
    calibrate: Path,
    more: Path,
    tune: Path,
    work: Path,
    model: str = defaults.MODEL,
    photos: int = 480,
    tuning_photos: int = 128,
) -> None:
    """The photos to fit on come from CALIBRATE and MORE in turn. With no tuning photos, the profile goes into WORK."""
    with distributed.process_group():
        vlm, halves = hime.load(model), [hime.read_dataset(path, limit=photos // 2) for path in (calibrate, more)]
        samples = [sample for pair in zip(*halves, strict=True) for sample in pair]
        profile = without_unguarded_winners(hime.shipped_profile(vlm.identity))
        known, new = profile.provenance, recorded_photos(samples, check_photos(sample.image for sample in samples))
        profile = profile.recording(photos=[*known.photos, *(photo for photo in new if photo not in known.photos)])
        calibration = Calibration(vlm, samples, known.prompt, coco_vocabulary(), known.seed, work)
        profile = with_method(profile, Grounded(), calibration)
        if tuning_photos:
            profile = hime.tune(vlm, profile, hime.read_dataset(tune, limit=tuning_photos), work)
        path = next(path for path, fitted in shipped_profiles().items() if fitted.name == known.model.name)
        distributed.on_main(partial(small(profile).save, path if tuning_photos else work / path.name))


if __name__ == "__main__":
    typer.run(main)
