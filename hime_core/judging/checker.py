"""The default verifier: the unedited model judges each claim, and a detector joins in on doubtful ones of COCO's 80."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import log, tanh
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from hime_core.common import defaults
from hime_core.common.files import ASSETS, PathLike
from hime_core.common.keys import work_key
from hime_core.common.records import read_document
from hime_core.data.images import ImageLike
from hime_core.editing.provenance import MarkCalibration, ModelIdentity
from hime_core.judging import signals
from hime_core.judging.detection import Detection
from hime_core.judging.verdicts import Finding
from hime_core.objects.claims import Claim
from hime_core.objects.vocabulary import Verdict, coco_vocabulary

if TYPE_CHECKING:
    from hime_core.engine.asking import Interview
    from hime_core.engine.vlm import VLM
    from hime_core.judging.detector import Detector

CALIBRATIONS = ASSETS / "checkers"

# Chosen for SmolVLM-500M on the tuning photos, as docs/marks.md explains.
RED_BELOW = 0.6
GREEN_FROM = 0.85
# The weights of the model's log-odds and of DETR's, and an intercept, as scripts/fit_checker.py prints them.
BLEND = (0.837, 0.14, -0.157)

_SEEMS = {"present": "seems to see it", "unsure": "seems unsure", "hallucinated": "seems not to see it"}

# A guess: most claims are true, and a model is surer than it should be.
UNCALIBRATED = MarkCalibration(slope=0.5, intercept=1.0, claims=0)


class ShippedCalibration(BaseModel):
    model: ModelIdentity
    marks: MarkCalibration


@dataclass(frozen=True)
class Evidence:
    """What has been found out about one claim. Each step is taken only if the earlier ones leave doubt."""

    answer: float  # as `MarkCalibration` takes it
    reading: float | None = None  # the score of the sentence's probe
    detected: float | None = None  # the score of the detector's best box

    def log_odds(self, calibration: MarkCalibration) -> float:
        own = calibration.slope * self.answer + calibration.intercept
        if calibration.probes and self.reading is not None:
            of_answer, of_reading, intercept = calibration.probes.together
            own = of_answer * self.answer + of_reading * self.reading + intercept
        return own if self.detected is None else BLEND[0] * own + BLEND[1] * logit(self.detected) + BLEND[2]


class Checker:
    """Judges claims about a photo with a model's own, unedited weights.

    Args:
        vlm: The model that judges, which need not be the one that wrote the text.
        calibration: A tuned profile's `provenance.marks`. The one that is shipped for the model comes first. With
            neither, each reason says that its confidence is uncalibrated.
        detector: A name, which is loaded when it is first needed, a `Detector`, what one has detected, or None.
        persist: Let photos' features be cached on disk.
    """

    def __init__(
        self,
        vlm: "VLM",
        calibration: MarkCalibration | None = None,
        detector: "PathLike | Detector | Detection | None" = defaults.DETECTOR,
        *,
        persist: bool = False,
    ) -> None:
        self._vlm, self._detector, self._persist = vlm, detector, persist
        self.calibration = shipped_calibration(vlm.identity) or calibration or UNCALIBRATED

    @property
    def description(self) -> str:
        """Whose judgement the verdicts are."""
        helped = "" if self._detector is None else ", helped by an object detector"
        return f"the unedited {self._vlm.name}{helped}" + ("" if self.calibration.claims else " (uncalibrated)")

    @property
    def digest(self) -> str:
        """Equal for checkers that give the same findings."""
        rules = [signals.INSTRUCTION, RED_BELOW, GREEN_FROM, BLEND]
        return work_key(model=self._vlm, calibration=self.calibration, detector=self._loaded_detector(), rules=rules)

    def verify(self, image: ImageLike, claims: Sequence[Claim]) -> list[Finding]:
        return [self._finding(claim, found) for claim, found in zip(claims, self.examine(image, claims), strict=True)]

    def ask(self, image: ImageLike, claims: Sequence[Claim], known: dict[str, float] | None = None) -> list[float]:
        """Each claim's confidence after the first step alone, which is quick and depends only on its noun.

        `known` holds this photo's confidences by noun, and gains the new ones.
        """
        known = {} if known is None else known
        if new := {claim.noun: claim for claim in claims if claim.noun not in known}:
            found = self._first_step(image, list(new.values()))[1]
            known.update(zip(new, (sigmoid(evidence.log_odds(self.calibration)) for evidence in found), strict=True))
        return [known[claim.noun] for claim in claims]

    def examine(self, image: ImageLike, claims: Sequence[Claim]) -> list[Evidence]:
        if not claims:
            return []
        interview, found = self._first_step(image, claims)
        if probes := self.calibration.probes:
            doubted = self._doubted(found)
            readings = signals.readings(interview, [claims[n] for n in doubted], probes.sentence)
            for n, reading in zip(doubted, readings, strict=True):
                found[n] = replace(found[n], reading=reading)
        listed = coco_vocabulary().categories
        doubted = [n for n in self._doubted(found) if claims[n].object in listed]
        if doubted and (detector := self._loaded_detector()):
            seen = detector if isinstance(detector, Detection) else detector.glance(image)
            for n in doubted:
                found[n] = replace(found[n], detected=seen.scores.get(claims[n].object))
        return found

    def _first_step(self, image: ImageLike, claims: Sequence[Claim]) -> tuple["Interview", list[Evidence]]:
        from hime_core.engine.asking import Interview

        interview, probes = Interview(self._vlm, image, self._persist), self.calibration.probes
        return interview, [Evidence(a) for a in signals.answers(interview, claims, probes.question if probes else None)]

    def _doubted(self, found: Sequence[Evidence]) -> list[int]:
        """Each claim's own evidence decides, so that its finding is the same in any batch."""
        return [n for n, evidence in enumerate(found) if sigmoid(evidence.log_odds(self.calibration)) < GREEN_FROM]

    def _loaded_detector(self) -> "Detector | Detection | None":
        return load_detector(str(self._detector)) if isinstance(self._detector, str | os.PathLike) else self._detector

    def _finding(self, claim: Claim, found: Evidence) -> Finding:
        calibration, asked = self.calibration, f'Asked "{signals.question(claim)}", {Path(self._vlm.name).name}'
        if calibration.probes:
            reasons = [f"{asked} {_SEEMS[verdict(sigmoid(Evidence(found.answer).log_odds(calibration)))]}."]
        else:
            word, sureness = "yes" if found.answer > 0 else "no", min(0.99, sigmoid(abs(found.answer)))
            reasons = [f"{asked} says {word} ({sureness:.0%})."]
        if found.reading is not None:
            reasons.append(f"Reading the sentence, it {_SEEMS[verdict(sigmoid(found.reading))]}.")
        if found.detected is not None:
            reasons.append(f'The detector\'s best match for "{claim.object}" scores {found.detected:.0%}.')
        if not calibration.claims:
            reasons.append("The confidence is uncalibrated; `hime tune` calibrates it.")
        confidence = sigmoid(found.log_odds(calibration))
        return Finding(verdict(confidence), round(confidence, 4), " ".join(reasons))


def verdict(confidence: float) -> Verdict:
    return "hallucinated" if confidence < RED_BELOW else "present" if confidence >= GREEN_FROM else "unsure"


def sigmoid(log_odds: float) -> float:
    return (1 + tanh(log_odds / 2)) / 2


def logit(probability: float) -> float:
    """Kept within about 9 of zero, since a detector's scores mean nothing beyond that."""
    return log((probability + 1e-4) / (1 - probability + 1e-4))


@cache
def load_detector(name: str) -> "Detector":
    from hime_core.judging.detector import Detector  # it imports transformers, for which the page must not wait

    return Detector(name)


@cache
def _shipped() -> list[ShippedCalibration]:
    return [read_document(path).parse(ShippedCalibration) for path in sorted(CALIBRATIONS.glob("*.json"))]


def shipped_calibration(model: ModelIdentity) -> MarkCalibration | None:
    wanted = model.fingerprint, model.image_settings
    return next((s.marks for s in _shipped() if (s.model.fingerprint, s.model.image_settings) == wanted), None)
