"""A profile: everything that fitting learnt about one model, in one safetensors file."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from hime_core.analysis.his import Array, LayerScores
from hime_core.common.defaults import MAX_HEAD_CHANNELS, MAX_HEADS, RANK
from hime_core.common.errors import HimeError, first_line
from hime_core.common.files import ASSETS, PathLike, staged, usual_permissions
from hime_core.common.keys import work_key
from hime_core.editing.edit import Edit, Fitted, HeadGains, Subspace
from hime_core.editing.provenance import ModelIdentity, Provenance, Tuned
from hime_core.editing.settings import PairStyle, Setting, Sink, Target, Weighting
from hime_core.engine.arms import Arm
from hime_core.methods import METHODS, PAPER, label
from hime_core.methods.base import Method, layer_strengths
from hime_core.methods.grounded import MAPS
from hime_core.methods.naming import parse_arm
from hime_core.models.digests import tensor_digest

FORMAT_VERSION = 3  # version 2 is the same, but has gains only for whole heads, and version 1 has none


@dataclass(frozen=True, eq=False)
class Profile:
    """All that fitting and tuning learnt about one model. Edits are cut from it."""

    provenance: Provenance
    scores: dict[PairStyle, LayerScores] = field(repr=False)
    subspaces: dict[str, Fitted] = field(repr=False)

    @property
    def model(self) -> ModelIdentity:
        return self.provenance.model

    @property
    def pair_styles(self) -> list[PairStyle]:
        return list(self.provenance.pairs)

    @property
    def his(self) -> Array:
        """HIS of each layer, under the first pair style."""
        return self.scores[self.pair_styles[0]].his

    @property
    def methods(self) -> list[str]:
        """The names of those that it was fitted for."""
        return [name for name, m in METHODS.items() if m.stored_names(self.pair_styles) <= self.subspaces.keys()]

    @property
    def default_method(self) -> str:
        """The tuned method that hallucinated least among those that beat the original; else the first one."""
        tuned = self.provenance.tuned
        winners = [name for name in self.methods if name in tuned and tuned[name].beats_original]
        return min(winners, key=lambda name: tuned[name].measured.invented_share, default=self.methods[0])

    def setting(self, method: str | None = None, *, paper: bool = False, **changes: Any) -> Setting:
        """The setting that `edit` would use with these arguments, checked against what the profile holds."""
        name = method or (PAPER if paper else self.default_method)
        if name not in self.methods:
            remedy = "; fit a profile with it" if name in METHODS else ""
            raise HimeError(f"The profile has {', '.join(self.methods)}, but no method {name!r}{remedy}.")
        tuned = None if paper else self.provenance.tuned.get(name)
        setting = (tuned.setting if tuned else self.method(name).default(self.model)).but(**changes)
        setting = setting.but(method=name, pairs=setting.pairs or self.pair_styles[0])
        for option, allowed in (("target", METHODS[name].targets), ("sink", METHODS[name].sinks)):
            if getattr(setting, option) not in allowed:
                raise HimeError(f"The {option} of `{name}` must be `{'` or `'.join(allowed)}`.")
        rank = self.rank(setting)
        if changes.get("k") is None or isinstance(self.subspace(setting), HeadGains):  # a large k means all heads
            setting = setting.but(k=min(setting.k, rank))
        if setting.k > rank:
            raise HimeError(f"k is {setting.k}, but the profile holds {rank} directions a layer; use {rank} or fewer.")
        if setting.layers[1] > self.model.depth:
            raise HimeError(f"The layers end at {setting.layers[1]}, but the model has only {self.model.depth}.")
        return setting

    def method(self, name: str) -> Method:
        return METHODS[name].as_stored(self.subspaces.get(name))

    def subspace(self, setting: Setting) -> Fitted:
        if setting.pairs not in self.scores:
            raise HimeError(f"The profile has no {setting.pairs} pairs, only {', '.join(self.pair_styles)}.")
        return METHODS[setting.method].subspace(setting, self.subspaces, self.provenance)

    def rank(self, setting: Setting) -> int:
        """The largest k that this setting could have."""
        return self.subspace(setting).values.shape[1]

    def strengths(self, setting: Setting) -> Array:
        return layer_strengths(setting, self._his_for(setting))

    def _his_for(self, setting: Setting) -> Array:
        return self.scores[setting.pairs or self.pair_styles[0]].his

    def edit(
        self,
        method: str | None = None,
        *,
        paper: bool = False,
        k: int | None = None,
        layers: range | tuple[int, int] | str | None = None,
        strength: float | None = None,
        weighting: Weighting | None = None,
        pairs: PairStyle | None = None,
        target: Target | None = None,
        sink: Sink | None = None,
    ) -> Edit:
        """Cut an edit, which takes milliseconds. Whatever is not given is as in the method's tuned setting.

        Args:
            method: By default the one that did best in tuning.
            paper: Start from the method's published setting, and by default from the paper's method.
            k: How many directions to edit in each layer; for `grounded`, how many attention heads.
            layers: Such as `range(20, 32)` or "20:32": counted from 0, and without the last.
            strength: 0 is the original model.
            weighting: "his" scales each layer by its HIS complement, and "uniform" does not.
            pairs: The pair style whose HIS and directions to use.
            target: "both" edits up_proj and down_proj, and "down" only the latter.
            sink: "drop" leaves the first token out of the paper's pooling.
        """
        choices = {"weighting": weighting, "pairs": pairs, "target": target, "sink": sink}
        setting = self.setting(method, paper=paper, k=k, layers=layers, strength=strength, **choices)
        his, tuned = self._his_for(setting), self.provenance.tuned.get(setting.method)
        factors = self.method(setting.method).factors(setting, self.subspace(setting), his)
        measured = tuned.measured if tuned and label(tuned.setting) == label(setting) else None
        known, losses = self.provenance, tuned.losses if tuned and measured else ()
        return Edit(label(setting), setting, self.model, factors, measured, known.photos, known.marks, losses)

    def arm(self, text: str) -> Arm:
        """One way to answer, written as for `--edit`: an edit, a decoder with its parameters, beams, or all of those.

        Args:
            text: Such as "hime k=5", "vcd alpha=2", "grounded dola" or "beams=3".
        """
        return parse_arm(text, self.edit, self.provenance)

    def with_tuned(self, tuned: Tuned) -> "Profile":
        return self.recording(tuned={**self.provenance.tuned, tuned.setting.method: tuned})

    def recording(self, **changes: Any) -> "Profile":
        """A copy with these changes to its provenance."""
        return replace(self, provenance=self.provenance.model_copy(update=changes))

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, whole or not at all."""
        metadata = {"hime_profile": str(FORMAT_VERSION), "provenance": self.provenance.model_dump_json()}
        with staged(path) as draft, usual_permissions(draft):
            try:
                save_file(self._tensors(), draft, metadata)
            except SafetensorError as error:
                raise HimeError(f"Cannot write {path}: {first_line(error)}") from error

    @property
    def digest(self) -> str:
        """Equal for profiles that give the same edit for every setting, however they are tuned."""
        tensors = {name: tensor_digest(tensor) for name, tensor in self._tensors().items()}
        return work_key(tensors=tensors, seed=self.provenance.seed)

    def _tensors(self) -> dict[str, torch.Tensor]:
        tensors = {f"his/{style}": torch.from_numpy(np.stack(rows)) for style, rows in self.scores.items()}
        for name, subspace in self.subspaces.items():
            tensors |= {f"{name}:{part}": t.contiguous() for part, t in subspace._asdict().items() if t is not None}
        return tensors

    @classmethod
    def load(cls, path: PathLike) -> "Profile":
        """Read a saved profile. Raises HimeError for one that is damaged or from a newer release."""
        provenance = read_provenance(path)
        depth, width = provenance.model.depth, provenance.model.width
        known = sorted(name for method in METHODS.values() for name in method.stored_names(list(provenance.pairs)))
        try:
            with safe_open(path, "pt") as file:
                stored = set(file.keys())
                scores = {s: LayerScores(*_read(file, f"his/{s}", 3, depth).double().numpy()) for s in provenance.pairs}
                subspaces = {
                    name: _read_subspace(file, name, depth, width) for name in known if f"{name}:read" in stored
                }
                gains = {name: _read_gains(file, name, depth) for name in known if f"{name}:changes" in stored}
            if not scores or depth < 1:
                raise ValueError("it has no HIS")
        except (SafetensorError, ValueError, RuntimeError) as error:
            raise HimeError(f"{path} is a damaged profile ({first_line(error)}); fit or download it again.") from error
        return cls(provenance, scores, {**subspaces, **gains})

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for subspace in self.subspaces.values() for part in subspace if part is not None)


def _read(file: Any, name: str, *shape: int) -> torch.Tensor:
    """The shape is checked before the values are read."""
    if file.get_slice(name).get_shape() != list(shape):
        raise ValueError(f"{name} does not have the shape {shape}")
    if not (tensor := file.get_tensor(name).clone()).isfinite().all():
        raise ValueError(f"{name} has values that are not finite")
    return tensor


def _read_subspace(file: Any, name: str, depth: int, width: int) -> Subspace:
    _, rank = file.get_slice(f"{name}:values").get_shape()
    if not 1 <= rank <= RANK:
        raise ValueError(f"{name} has {rank} directions a layer, not from 1 to {RANK}")
    oblique = f"{name}:write" in file.keys()  # noqa: SIM118 (not a dict)
    read, values = _read(file, f"{name}:read", depth, rank, width), _read(file, f"{name}:values", depth, rank)
    write = _read(file, f"{name}:write", depth, rank, width).float() if oblique else None
    return Subspace(read.float(), values.float(), write)


def _read_gains(file: Any, name: str, depth: int) -> HeadGains:
    _, heads = file.get_slice(f"{name}:effects").get_shape()
    if not 1 <= heads <= MAX_HEADS:
        raise ValueError(f"{name} has {heads} heads a layer, not from 1 to {MAX_HEADS}")
    channels = file.get_slice(f"{name}:changes").get_shape()[3:4]
    if not all(1 <= count <= MAX_HEAD_CHANNELS for count in channels):
        raise ValueError(f"{name} has {channels[0]} channels a head, not from 1 to {MAX_HEAD_CHANNELS}")
    changes = _read(file, f"{name}:changes", depth, len(MAPS), heads, *channels)
    return HeadGains(changes.float(), _read(file, f"{name}:effects", depth, heads).float())


def read_provenance(path: PathLike) -> Provenance:
    if not Path(path).is_file():
        raise HimeError(f"There is no profile at {path}.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        if "hime_profile" not in metadata:
            raise HimeError(f"{path} is a safetensors file, but not a HIME profile.")
        if (version := metadata["hime_profile"]) not in map(str, range(1, FORMAT_VERSION + 1)):
            raise HimeError(f"{path} has format version {version}, newer than this release reads; upgrade HIME Studio.")
        return Provenance.model_validate_json(metadata["provenance"])
    except (SafetensorError, KeyError, ValidationError) as error:
        raise HimeError(
            f"{path} is damaged or not a profile ({first_line(error)}); fit or download it again."
        ) from error


def shipped_profiles() -> dict[Path, ModelIdentity]:
    return {path: read_provenance(path).model for path in sorted((ASSETS / "profiles").glob("*.safetensors"))}


def shipped_profile(model: ModelIdentity | str) -> Profile:
    """The profile that comes with the package, for a loaded model's identity or a Hub name."""
    for path, fitted in shipped_profiles().items():
        if fitted.name.lower() == model.lower() if isinstance(model, str) else fitted.fingerprint == model.fingerprint:
            return Profile.load(path)
    name = model if isinstance(model, str) else model.name
    raise HimeError(f"No profile is shipped for {name}; make one with `hime tune` and pass it as --profile.")
