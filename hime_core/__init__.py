"""Edit a vision-language model's weights so that it names fewer objects that are not in the picture."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hime_core.analysis.inspection import direction_words as direction_words
    from hime_core.analysis.inspection import pair_scores as pair_scores
    from hime_core.common.errors import HimeError as HimeError
    from hime_core.data.captions import read_captions as read_captions
    from hime_core.data.datasets import Sample as Sample
    from hime_core.data.datasets import read_dataset as read_dataset
    from hime_core.data.images import load_image as load_image
    from hime_core.editing.edit import Edit as Edit
    from hime_core.engine.arms import Arm as Arm
    from hime_core.engine.vlm import VLM as VLM
    from hime_core.engine.vlm import load as load
    from hime_core.evaluation.chair import Chair as Chair
    from hime_core.evaluation.runner import evaluate as evaluate
    from hime_core.judging.checker import Checker as Checker
    from hime_core.judging.detector import Detector as Detector
    from hime_core.profile import Profile as Profile
    from hime_core.profile import shipped_profile as shipped_profile
    from hime_core.workflows.calibrate import calibrate as calibrate
    from hime_core.workflows.check import check as check
    from hime_core.workflows.check import check_all as check_all
    from hime_core.workflows.compare import compare as compare
    from hime_core.workflows.compare_all import compare_all as compare_all
    from hime_core.workflows.explain import explain as explain
    from hime_core.workflows.export import export as export
    from hime_core.workflows.fit import fit as fit
    from hime_core.workflows.tabulate import tabulate as tabulate
    from hime_core.workflows.tune import tune as tune

# Huge pages for large tensors: a batch's logits are new memory at every token, and small pages are slow to map.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

# Names resolve on first use, so that scoring and `hime --help` never wait for torch.
_HOMES = {
    "Arm": "engine.arms",
    "Chair": "evaluation.chair",
    "Checker": "judging.checker",
    "Detector": "judging.detector",
    "Edit": "editing.edit",
    "HimeError": "common.errors",
    "Profile": "profile",
    "Sample": "data.datasets",
    "VLM": "engine.vlm",
    "calibrate": "workflows.calibrate",
    "check": "workflows.check",
    "check_all": "workflows.check",
    "compare": "workflows.compare",
    "compare_all": "workflows.compare_all",
    "direction_words": "analysis.inspection",
    "evaluate": "evaluation.runner",
    "explain": "workflows.explain",
    "export": "workflows.export",
    "fit": "workflows.fit",
    "load": "engine.vlm",
    "load_image": "data.images",
    "pair_scores": "analysis.inspection",
    "read_captions": "data.captions",
    "read_dataset": "data.datasets",
    "shipped_profile": "profile",
    "tabulate": "workflows.tabulate",
    "tune": "workflows.tune",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
