"""A control: the paper's setting with random directions, which come from the profile's seed and are not stored."""

from collections.abc import Mapping, Sequence
from typing import Any

from hime_core.editing.edit import Fitted, Subspace
from hime_core.editing.provenance import ModelIdentity, Provenance
from hime_core.editing.settings import PairStyle, Setting
from hime_core.methods.base import Method
from hime_core.methods.hime import Hime


class Random(Method):
    name, description = "random", "a control"

    def default(self, model: ModelIdentity) -> Setting:
        return Hime().default(model).but(method=self.name)

    def fit(self, calibration: Any) -> dict[str, Subspace]:
        return {}

    def stored_names(self, styles: Sequence[PairStyle]) -> set[str]:
        return set()

    def subspace(self, setting: Setting, stored: Mapping[str, Fitted], provenance: Provenance) -> Subspace:
        from hime_core.analysis.svd import random_directions

        return random_directions(provenance.model.depth, provenance.model.width, provenance.seed % 2**32)
