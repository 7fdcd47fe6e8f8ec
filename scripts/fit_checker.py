"""Fit a shipped model's checker on `calibrate`, and write it to `assets/checkers`.

Run `python -m scripts.fit_checker DATA --model MODEL`, where DATA holds `coco/`.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path

import torch
import typer

import hime_core as hime
from benchmarks.labelled_captions import own_captions, sugarcrepe
from hime_core.common import defaults
from hime_core.editing.provenance import MarkCalibration, Probe, Probes
from hime_core.judging.checker import CALIBRATIONS, Evidence, ShippedCalibration, logit
from hime_core.judging.logistic import fit_logistic
from scripts.checker_signals import Example, Signals

type State = Callable[[Example], torch.Tensor]

PENALTY = 0.3  # on a probe's weights, for standardised states and for each of their numbers
FOLDS = 5


def labelled(examples: Sequence[Example]) -> list[Example]:
    return [example for example in examples if example.caption.truth(example.claim) is not None]


def truths(examples: Sequence[Example]) -> torch.Tensor:
    return torch.tensor([example.caption.truth(example.claim) for example in examples])


def fit_weights(examples: Sequence[Example], state: State) -> tuple[torch.Tensor, float]:
    states = torch.stack(list(map(state, examples)))
    weights, bias = fit_logistic(states / states.std(0), truths(examples), PENALTY * states.shape[1])
    return weights / states.std(0), bias


def fit_probe(
    examples: Sequence[Example], state: State, layers: list[int], scored: Sequence[Example]
) -> tuple[Probe, torch.Tensor]:
    """A probe, and a score for each of `scored` from a like probe that has not seen its photo."""
    folds = {photo: n % FOLDS for n, photo in enumerate(sorted({example.caption.photo for example in examples}))}
    others = [fit_weights([e for e in examples if folds[e.caption.photo] != fold], state) for fold in range(FOLDS)]
    held_out = [state(e) @ others[folds[e.caption.photo]][0] + others[folds[e.caption.photo]][1] for e in scored]
    weights, bias = fit_weights(examples, state)
    rows = weights.double().round(decimals=5).view(len(layers), -1).tolist()
    return Probe(layers=layers, weights=rows, bias=round(bias, 3)), torch.stack(held_out)


def main(data: Path, model: str = defaults.MODEL) -> None:
    signals = Signals(hime.load(model))
    captions = own_captions(data, model, "calibrate")
    photos = {caption.photo for caption in captions}
    own = labelled(signals.of(captions))
    twins = labelled(signals.of([c for pair in sugarcrepe(data, "calibrate") for c in pair if c.photo in photos]))
    question, answers = fit_probe(own + twins, attrgetter("question"), signals.question_layers, own)
    sentence, readings = fit_probe(own + twins, attrgetter("sentence"), signals.sentence_layers, own)

    # Half of SugarCrepe's captions are false, so only the model's own say how likely a claim is.
    slope, intercept = coefficients(answers[:, None], truths(own))
    of_answer, of_reading, together = coefficients(torch.stack([answers, readings], dim=1), truths(own))
    probes = Probes(question=question, sentence=sentence, together=(of_answer, of_reading, together))
    marks = MarkCalibration(slope=slope, intercept=intercept, claims=len(own), probes=probes)
    path = CALIBRATIONS / f"{Path(model).name}.json"
    path.write_text(ShippedCalibration(model=signals.vlm.identity, marks=marks).model_dump_json() + "\n")
    print(f"Wrote {path.name}, from {len(own)} claims of its own and {len(twins)} of SugarCrepe's.")

    seen = [
        (Evidence(float(answer), float(reading)).log_odds(marks), logit(e.detected), e.caption.truth(e.claim))
        for e, answer, reading in zip(own, answers, readings, strict=True)
        if e.detected is not None
    ]
    table = torch.tensor(seen)
    print(f"Its best BLEND with the detector, from {len(seen)} claims: {coefficients(table[:, :2], table[:, 2])}")


def coefficients(features: torch.Tensor, true: torch.Tensor) -> list[float]:
    """A weight for each feature, and then the intercept."""
    weights, intercept = fit_logistic(features, true)
    return [round(value, 3) for value in (*weights.tolist(), intercept)]


if __name__ == "__main__":
    typer.run(main)
