"""Taking an edit away: a PEFT adapter, or a checkpoint with the edit in its weights."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch.nn.functional import pad

from hime_core.common.errors import HimeError, first_line
from hime_core.common.files import PathLike, require_vacant, staged
from hime_core.common.progress import Bar
from hime_core.editing.edit import Edit, Gains, Site
from hime_core.engine.hooks import linear_map
from hime_core.engine.vlm import VLM
from hime_core.models.checkpoint import read_weights, write_weights
from hime_core.workflows.model_card import model_card

_DESCRIPTIONS = ("config.json", "generation_config.json", "*.index.json")


def export(vlm: VLM, edit: Edit, out: PathLike, format: str = "adapter") -> Path:
    """Write an edit, with a model card and the processor, to a folder that appears whole or not at all. Returns it.

    Args:
        vlm: The model. The export is made from its checkpoint's own weights, however it was loaded.
        edit: One that changes something.
        out: A new or empty folder.
        format: "adapter" for the smallest PEFT adapter that holds the edit, "lora" for one of that kind whatever its
            size, or "merged" for a checkpoint with the edit in its weights.
    """
    out = Path(out).absolute()
    writers = {"adapter": _write_smallest, "lora": _write_lora, "merged": _write_merged}
    if format not in writers:
        raise HimeError(f"The format must be adapter, lora or merged, not {format!r}.")
    edit.model.require_same(vlm.identity)
    if not edit.factors:
        raise HimeError("This edit changes nothing: its strength is 0 in every layer.")
    require_vacant(out)
    with staged(out) as draft:
        draft.mkdir()
        try:
            adapter = writers[format](vlm, edit, draft)
        except SafetensorError as error:
            raise HimeError(f"Cannot write {out}: {first_line(error)}") from error
        vlm.save_processor(draft)
        (draft / "README.md").write_text(model_card(edit, adapter), encoding="utf-8")
    return out


def _locate(vlm: VLM, edit: Edit) -> dict[Site, tuple[Path, str]]:
    """Each edited matrix's shard and key. Names on disk differ from those in memory, and towers have MLPs too."""
    if "quantization_config" in vlm.checkpoint.config:
        raise HimeError(f"{vlm.name} is stored quantised; export from its 16-bit checkpoint.")
    keys = [
        (shard, key)
        for shard in vlm.checkpoint.shards
        for key in read_weights(shard)
        if "vision" not in key and "visual" not in key
    ]
    places = {}
    for site in edit.factors:
        ending = f"layers.{site.layer}.{linear_map(vlm.layers, site)[0]}.weight"
        found = [place for place in keys if place[1].endswith(ending)]
        if len(found) != 1:
            raise HimeError(f"{vlm.name} has {len(found)} tensors that could be layer {site.layer}'s {site.matrix}.")
        places[site] = found[0]
    return places


def _require_finite(weights: torch.Tensor, site: Site) -> None:
    if not weights.isfinite().all():
        raise HimeError(f"The edit gives layer {site.layer} weights that are not finite; try less strength.")


def _write_smallest(vlm: VLM, edit: Edit, folder: Path) -> dict[str, Any]:
    """IA3 stores gains as they are, where LoRA needs a rank for each channel. It would scale a bias too, though."""
    modules = {site: linear_map(vlm.layers, site)[1] for site in edit.factors}
    gains = {site: own for site, own in edit.factors.items() if isinstance(own, Gains)}
    if len(gains) < len(modules) or any(g.side == "output" and modules[s].bias is not None for s, g in gains.items()):
        return _write_lora(vlm, edit, folder)
    names, tensors = _module_names(vlm, edit), {}
    for site, own in gains.items():
        _require_finite(own.gains, site)
        if own.side == "input":
            tensors[f"{names[site]}.ia3_l"] = own.of_channels(modules[site].in_features)[None, :]
        else:
            tensors[f"{names[site]}.ia3_l"] = own.of_channels(modules[site].out_features)[:, None]
    on_input = [names[site] for site, own in gains.items() if own.side == "input"]
    return _write_adapter(vlm, edit, folder, tensors, peft_type="IA3", feedforward_modules=on_input)


def _write_lora(vlm: VLM, edit: Edit, folder: Path) -> dict[str, Any]:
    """Its rank is that of the largest change. Its scale is 1, since each layer's strength is in the matrices."""
    names, weights, tensors = _module_names(vlm, edit), vlm.checkpoint.weights(), {}
    deltas = {site: edit.factors[site].delta(weights[key]) for site, (_, key) in _locate(vlm, edit).items()}
    rank = max(len(a) for _, a in deltas.values())
    while deltas:
        site, (b, a) = deltas.popitem()
        _require_finite(torch.cat([b.T, a], dim=1), site)
        tensors[f"{names[site]}.lora_A.weight"] = pad(a, (0, 0, 0, rank - len(a))).contiguous()
        tensors[f"{names[site]}.lora_B.weight"] = pad(b, (0, rank - len(a))).contiguous()
    return _write_adapter(vlm, edit, folder, tensors, peft_type="LORA", r=rank, lora_alpha=rank)


def _module_names(vlm: VLM, edit: Edit) -> dict[Site, str]:
    names = {module: name for name, module in vlm.model.named_modules()}
    return {site: names[linear_map(vlm.layers, site)[1]] for site in edit.factors}


def _write_adapter(
    vlm: VLM, edit: Edit, folder: Path, tensors: dict[str, torch.Tensor], **config: Any
) -> dict[str, Any]:
    """Returns the adapter's whole configuration."""
    write_weights({f"base_model.model.{name}": t for name, t in tensors.items()}, folder / "adapter_model.safetensors")
    targets = list(_module_names(vlm, edit).values())
    config |= {"base_model_name_or_path": vlm.name, "target_modules": targets, "inference_mode": True}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    return config


def _write_merged(vlm: VLM, edit: Edit, folder: Path) -> None:
    places = _locate(vlm, edit)
    for shard in Bar(vlm.checkpoint.shards, desc="Writing shards"):
        tensors = read_weights(shard)
        for site, (home, key) in places.items():
            if home == shard:
                b, a = edit.factors[site].delta(tensors[key])
                tensors[key] = (tensors[key].float() + b @ a).to(tensors[key].dtype)
                _require_finite(tensors[key], site)
        write_weights(tensors, folder / shard.name)
    described = [path for pattern in _DESCRIPTIONS for path in vlm.checkpoint.folder.glob(pattern)]
    for path in described + vlm.checkpoint.companions:
        shutil.copyfile(path, folder / path.name)
