"""Fitting `grounded`: the model captions photos and checks its own nouns, and the gains then learn from that."""

from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from hime_core.analysis.calibration import Calibration
from hime_core.common.keys import work_key
from hime_core.common.progress import portion
from hime_core.editing.edit import Edit, HeadGains
from hime_core.methods.base import Method
from hime_core.methods.grounded import correction, lessons, training
from hime_core.methods.grounded.objective import Objective
from hime_core.methods.grounded.requirements import first_layer, working_bytes

CONSTANTS = lessons.CONSTANTS | training.CONSTANTS | correction.CONSTANTS
_LESSONS_SHARE, _TRAINING_SHARE = 0.6, 0.3  # of the time


def fit_gains(method: Method, calibration: Calibration) -> HeadGains:
    vlm = calibration.vlm
    setting = method.default(vlm.identity).but(layers=(first_layer(vlm), len(vlm.layers)))

    def edit_of(gains: HeadGains) -> Edit:
        return Edit(method.name, setting, vlm.identity, method.factors(setting, gains, calibration.his))

    with ExitStack() as scratch:
        work = calibration.work or Path(scratch.enter_context(TemporaryDirectory()))
        folder = work / f"lessons-{work_key(calibration=calibration, constants=lessons.CONSTANTS)}"
        taught = lessons.Lessons(calibration, folder)
        with portion(_LESSONS_SHARE):
            taught.prepare(f"Fitting {method.name} in about {working_bytes(vlm) / 1e9:.1f} GB beside the model")
        with portion(_TRAINING_SHARE):
            goal = Objective(vlm, calibration.vocabulary.categories, taught)
            checkpoint = folder / f"gains-{work_key(constants=training.CONSTANTS)}.safetensors"
            learner = training.train(vlm, taught, goal, edit_of, calibration.seed, checkpoint)
        with portion(1 - _LESSONS_SHARE - _TRAINING_SHARE), torch.no_grad():
            return correction.correct(calibration, taught, learner.gains(), learner.curvature(), edit_of)
