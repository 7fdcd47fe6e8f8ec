"""The paper's ablations as a list of edits: k by layers (Table 4), the weighting (Figure 5), and two controls."""

from collections.abc import Sequence
from typing import Any

from hime_core.editing.edit import Edit
from hime_core.editing.settings import from_layer
from hime_core.methods import PAPER, controls
from hime_core.profile import Profile

PAPER_KS = (2, 5, 10, 32)
PAPER_STARTS = (5, 10, 20, 30)  # of 32 layers


def sweep_edits(
    profile: Profile, method: str = PAPER, ks: Sequence[int] = (), layers: Sequence[Any] = (), **changes: Any
) -> list[Edit]:
    """Every k with every layer range, around the method's published setting with `changes`."""
    centre = profile.setting(method, paper=True, **changes)
    depth, rank = profile.model.depth, profile.rank(centre)
    ks = ks or [min(k, rank) for k in PAPER_KS]
    layers = layers or [from_layer(start, depth) for start in PAPER_STARTS]
    settings = [centre.but(k=k, layers=span) for span in layers for k in ks]
    settings += [centre, centre.but(weighting="uniform" if centre.weighting == "his" else "his")]
    edits = [profile.edit(**dict(setting)) for setting in settings]
    edits += [profile.edit(paper=True, pairs=centre.pairs, **control) for control in controls(centre)]
    return list({edit.label: edit for edit in edits}.values())
