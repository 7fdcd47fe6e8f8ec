"""A profile: everything that fitting learnt about one model, in one safetensors file."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from hime_core.analysis.his import Array, complement
from hime_core.analysis.svd import Subspace, random_directions
from hime_core.common.defaults import RANK
from hime_core.common.errors import HimeError, first_line
from hime_core.common.files import ASSETS, PathLike, staged, usual_permissions
from hime_core.common.keys import work_key
from hime_core.editing.edit import Edit, Factors, Site
from hime_core.editing.provenance import ModelIdentity, Provenance, Tuned
from hime_core.editing.settings import METHODS, Method, PairStyle, Setting, untuned
from hime_core.models.digests import tensor_digest

FORMAT_VERSION = 1
GROUNDED_STEP = 2.0  # the first-order drop in its objective at strength 1


class LayerScores(NamedTuple):
    his: Array
    low: Array
    high: Array


def subspace_name(method: Method, pairs: PairStyle | None = None, sink: str = "keep") -> str:
    return "/".join(filter(None, (method, pairs, "without-sink" if sink == "drop" else None)))


@dataclass(frozen=True, eq=False)
class Profile:
    provenance: Provenance
    scores: dict[PairStyle, LayerScores] = field(repr=False)
    subspaces: dict[str, Subspace] = field(repr=False)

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
    def his_complement(self) -> Array:
        return complement(self.his)

    @property
    def methods(self) -> list[Method]:
        return [method for method in METHODS if method != "grounded" or method in self.subspaces]

    @property
    def default_method(self) -> Method:
        """The tuned method that hallucinated least among those that beat the original; else the first one."""
        winners = {
            m: tuned.measured.edited["chair_i"] or 0.0
            for m, tuned in self.provenance.tuned.items()
            if tuned.beats_original
        }
        return min(winners, key=winners.__getitem__, default=self.methods[0])

    def setting(self, method: str | None = None, *, paper: bool = False, **changes: Any) -> Setting:
        """The method's tuned setting, or with `paper` its published one, with `changes` that are not None."""
        name = method or ("hime" if paper else self.default_method)
        if name not in self.methods:
            remedy = "; fit a profile on labelled photos to get it" if name in METHODS else ""
            raise HimeError(f"The profile has {', '.join(self.methods)}, but no method {name!r}{remedy}.")
        tuned = None if paper else self.provenance.tuned.get(name)
        setting = (tuned.setting if tuned else untuned(name, self.model.depth, self.model.family)).but(**changes)
        setting = setting.but(pairs=setting.pairs or self.pair_styles[0])
        rank = self.subspace(setting).read.shape[1]
        if changes.get("k") is None:
            setting = setting.but(k=min(setting.k, rank))
        if setting.k > rank:
            raise HimeError(f"k is {setting.k}, but the profile holds {rank} directions a layer; use {rank} or fewer.")
        if setting.layers[1] > self.model.depth:
            raise HimeError(f"The layers end at {setting.layers[1]}, but the model has only {self.model.depth}.")
        if name == "grounded" and setting.target != "down":
            raise HimeError("`grounded` edits down_proj alone, so its target must be `down`.")
        return setting

    def subspace(self, setting: Setting) -> Subspace:
        if setting.pairs not in self.scores:
            raise HimeError(f"The profile has no {setting.pairs} pairs, only {', '.join(self.pair_styles)}.")
        if setting.sink == "drop" and setting.method != "hime":
            raise HimeError("Only `hime` pools by attention, so only it can drop the sink token.")
        if setting.method == "random":
            return self._random
        pairs = None if setting.method == "grounded" else setting.pairs
        return self.subspaces[subspace_name(setting.method, pairs, setting.sink)]

    def strengths(self, setting: Setting) -> Array:
        """The strength that each layer of the model gets: 0 outside the range."""
        weights = complement(self.scores[setting.pairs or self.pair_styles[0]].his)
        strengths = np.zeros(self.model.depth)
        chosen = slice(*setting.layers)
        strengths[chosen] = setting.strength * (weights[chosen] if setting.weighting == "his" else 1.0)
        return strengths

    def edit(self, method: str | None = None, *, paper: bool = False, **changes: Any) -> Edit:
        """Cut an edit. `changes` are k, layers, strength, weighting, pairs, target and sink."""
        setting = self.setting(method, paper=paper, **changes)
        subspace, strengths, k = self.subspace(setting), self.strengths(setting), setting.k
        if setting.method == "grounded" and strengths.any():
            # Each direction lowers the objective by its squared singular value, to first order.
            drop = strengths @ subspace.values[:, :k].double().square().sum(1).numpy()
            if not drop > 0:
                raise HimeError("The profile's `grounded` directions are empty in these layers; fit it again.")
            strengths *= GROUNDED_STEP * setting.strength / drop
        factors = {}
        for layer in np.flatnonzero(strengths).tolist():
            pair = Factors(subspace.read[layer, :k].clone(), float(strengths[layer]) * subspace.written[layer, :k])
            if not pair.write.isfinite().all():
                raise HimeError(f"The profile gives an edit that is not finite in layer {layer}; fit it again.")
            factors[Site(layer, "down_proj")] = pair
            if setting.target == "both":
                factors[Site(layer, "up_proj")] = pair
        tuned = self.provenance.tuned.get(setting.method)
        measured = tuned.measured if tuned and tuned.setting.label == setting.label else None
        return Edit(setting, self.model, factors, measured, self.provenance.photos)

    def with_tuned(self, tuned: Tuned) -> "Profile":
        update = {"tuned": {**self.provenance.tuned, tuned.setting.method: tuned}}
        return replace(self, provenance=self.provenance.model_copy(update=update))

    def save(self, path: PathLike) -> None:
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
        provenance = read_provenance(path)
        depth, width = provenance.model.depth, provenance.model.width
        names = [name for style in provenance.pairs for name in pair_subspaces(style)]
        try:
            with safe_open(path, "pt") as file:
                if "grounded:read" in file.keys():  # noqa: SIM118 (not a dict)
                    names.append("grounded")
                scores = {s: LayerScores(*_read(file, f"his/{s}", 3, depth).double().numpy()) for s in provenance.pairs}
                subspaces = {name: _read_subspace(file, name, depth, width) for name in names}
            if not scores or depth < 1:
                raise ValueError("it has no HIS")
        except (SafetensorError, ValueError, RuntimeError) as error:
            raise HimeError(f"{path} is a damaged profile ({first_line(error)}); fit or download it again.") from error
        return cls(provenance, scores, subspaces)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for subspace in self.subspaces.values() for part in subspace if part is not None)

    @cached_property
    def _random(self) -> Subspace:
        return random_directions(self.model.depth, self.model.width, self.provenance.seed % 2**32)


def pair_subspaces(style: PairStyle) -> list[str]:
    """In the order of capture's poolings."""
    return [subspace_name("hime", style), subspace_name("hime", style, "drop"), subspace_name("nullu", style)]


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
    read, values = _read(file, f"{name}:read", depth, rank, width), _read(file, f"{name}:values", depth, rank)
    write = _read(file, f"{name}:write", depth, rank, width).float() if name == "grounded" else None
    return Subspace(read.float(), values.float(), write)


def read_provenance(path: PathLike) -> Provenance:
    if not Path(path).is_file():
        raise HimeError(f"There is no profile at {path}.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        if "hime_profile" not in metadata:
            raise HimeError(f"{path} is a safetensors file, but not a HIME profile.")
        if (version := metadata["hime_profile"]) != str(FORMAT_VERSION):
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
