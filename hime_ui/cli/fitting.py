"""Commands that make a profile: fit, tune and label."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import hime_core as hime
from hime_core.common import defaults, distributed
from hime_core.common.errors import HimeError
from hime_core.common.files import same_file
from hime_core.methods import METHODS
from hime_core.objects.official import read_vocabulary
from hime_ui.cli import options as o
from hime_ui.cli.printing import print_json, say
from hime_ui.wording import left_out, marks_outcome, outcome

if TYPE_CHECKING:
    from hime_core import Profile


def fit(
    data: o.Data,
    out: Annotated[Path, Option(help="The profile to write.")],
    images: o.Images = None,
    limit: o.Limit = None,
    model: o.Model = defaults.MODEL,
    quantize: o.Quantize = None,
    tiled: o.Tiled = False,
    detector: Annotated[str, Option(help="Labels the photos for swap and add pairs.")] = defaults.DETECTOR,
    prompt: o.Prompt = defaults.PROMPT,
    pairs: Annotated[list[str] | None, Option(help="given, swap, add or own; repeat it for several.")] = None,
    max_pairs: Annotated[int | None, Option(min=1, help="At most so many pairs of each style.")] = None,
    grounded: Annotated[bool, Option(help="Also fit grounded, which takes most of the time.")] = True,
    synonyms: Annotated[Path | None, Option(help="Read the labels with this CHAIR synonyms file's words.")] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    replace: o.Replace = False,
    as_json: o.Json = False,
) -> None:
    """Fit a profile: HIS, and every method's directions or gains."""
    vocabulary = read_vocabulary(synonyms)
    samples = hime.read_dataset(data, images, vocabulary=vocabulary, limit=limit)
    if _profile_at(out) and not replace:
        raise _would_replace(out)
    from hime_core.workflows.fit import NEED_LABELS
    from hime_core.workflows.labelling import with_labels

    vlm = hime.load(model, quantize=quantize, tiled=tiled)
    if NEED_LABELS & set(pairs or ()):
        samples = with_labels(samples, partial(hime.Detector, detector))
    profile = hime.fit(
        vlm,
        samples,
        prompt=prompt,
        pairs=pairs or (),
        max_pairs=max_pairs,
        methods=None if grounded else [name for name, method in METHODS.items() if not method.is_slow],
        vocabulary=vocabulary,
        seed=seed,
    )
    distributed.on_main(partial(profile.save, out))
    photos, unreadable = len(profile.provenance.photos), profile.provenance.unreadable
    if as_json:
        about = {"profile": str(out), "photos": photos, "unreadable": unreadable}
        print_json(about | {"methods": profile.methods, "his": profile.his.tolist()})
    else:
        say(f"Wrote {out}: {', '.join(profile.methods)}, from {photos} photos.{left_out(unreadable)}")
        print("`hime tune` chooses the settings.")


def tune(
    data: o.Data,
    out: Annotated[Path | None, Option(help="The profile to write; by default MODEL.safetensors, here.")] = None,
    images: o.Images = None,
    limit: o.Limit = None,
    model: o.Model = defaults.MODEL,
    quantize: o.Quantize = None,
    tiled: o.Tiled = False,
    profile: Annotated[Path | None, Option(help="Tune this profile on all of DATA, and fit nothing.")] = None,
    detector: Annotated[
        str, Option(help="Labels photos to calibrate a new model's marks; or none.")
    ] = defaults.DETECTOR,
    method: o.MethodName = None,
    synonyms: o.Synonyms = None,
    screen_photos: Annotated[int, Option(min=1, help="Photos on which every candidate is screened.")] = 64,
    finalists: Annotated[int, Option(min=1, help="Candidates that then caption all the tuning photos.")] = 3,
    work: Annotated[Path | None, Option(help="Where finished steps are kept; by default OUT.work.")] = None,
    replace: o.Replace = False,
    as_json: o.Json = False,
) -> None:
    """From photos to a finished profile: split, fit, and search for the best setting. Run it again to resume."""
    vocabulary = read_vocabulary(synonyms)
    samples = hime.read_dataset(data, images, vocabulary=vocabulary, limit=limit)
    out = out or Path(f"{Path(model).name}.safetensors")
    work = work or out.with_name(f"{out.name}.work")
    kept = _profile_at(out)
    if replace or (profile and same_file(out, profile)):
        kept = None
    start = hime.Profile.load(profile) if profile else None
    vlm = hime.load(model, quantize=quantize, tiled=tiled)
    # Only a repeat of the command that wrote a profile may name it again. Whether this is one is certain at the end.
    if kept and not (work.is_dir() and kept.model.fingerprint == vlm.identity.fingerprint):
        raise _would_replace(out)
    tuned = hime.calibrate(
        vlm,
        samples,
        work,
        method,
        profile=start,
        detector=partial(hime.Detector, detector) if o.detector_name(detector) else None,
        vocabulary=vocabulary,
        screen_photos=screen_photos,
        finalists=finalists,
    )
    if kept and (kept.digest, kept.provenance) != (tuned.digest, tuned.provenance):
        raise _would_replace(out, " The new one is finished, and will not be worked out again.")
    distributed.on_main(partial(tuned.save, out))
    best = tuned.provenance.tuned[method or tuned.methods[0]]
    if as_json:
        print_json({"profile": str(out), **best.model_dump()})
    else:
        say(f"Wrote {out}.\n{outcome(best)}{marks_outcome(tuned.provenance)}{left_out(tuned.provenance.unreadable)}")


def label(
    data: o.Data,
    out: Annotated[Path, Option(help="A new JSON Lines file.")],
    images: o.Images = None,
    detector: o.DetectorName = defaults.DETECTOR,
) -> None:
    """Write a dataset in which the detector has labelled every photo that had no labels."""
    samples = hime.read_dataset(data, images)
    if out.exists():
        raise HimeError(f"{out} exists; name a new file.")
    from hime_core.data.photo_checks import check_photos
    from hime_core.workflows.labelling import with_labels, write_dataset

    checked = check_photos(sample.image for sample in samples)
    samples = with_labels(checked.keep(samples), partial(hime.Detector, detector))
    distributed.on_main(partial(write_dataset, samples, out))
    say(f"Wrote {out}: {len(samples)} photos.{left_out(checked.problems)}")


def _profile_at(out: Path) -> "Profile | None":
    """What writing to `out` would replace. This fails before the slow part if that is anything but a profile."""
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        return hime.Profile.load(out) if out.exists() else None
    except HimeError:
        raise HimeError(f"{out} exists and is not a profile; name another file.") from None


def _would_replace(out: Path, more: str = "") -> HimeError:
    return HimeError(f"{out} holds another profile; name another file with --out, or add --replace.{more}")
