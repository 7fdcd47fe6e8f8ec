"""Taking an edit away: a PEFT adapter, or a checkpoint with the edit in its weights."""

import json
import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch.nn.functional import pad

from hime_core.common.errors import HimeError, first_line
from hime_core.common.files import PathLike, require_vacant, staged
from hime_core.common.progress import Bar
from hime_core.editing.edit import Edit, Site
from hime_core.engine.hooks import linear_map
from hime_core.engine.vlm import VLM
from hime_core.models.checkpoint import read_weights, write_weights
from hime_core.workflows.model_card import model_card

_DESCRIPTIONS = ("config.json", "generation_config.json", "*.index.json")


def export(vlm: VLM, edit: Edit, out: PathLike, format: str = "lora") -> Path:
    """Write an edit, with a model card and the processor, to a folder that appears whole or not at all. Returns it.

    Args:
        vlm: The model. The export is made from its checkpoint's own weights, however it was loaded.
        edit: One that changes something.
        out: A new or empty folder.
        format: "lora" for a PEFT adapter, or "merged" for a checkpoint with the edit in its weights.
    """
    out = Path(out).absolute()
    writers = {"lora": _write_adapter, "merged": _write_merged}
    if format not in writers:
        raise HimeError(f"The format must be lora or merged, not {format!r}.")
    edit.model.require_same(vlm.identity)
    if not edit.factors:
        raise HimeError("This edit changes nothing: its strength is 0 in every layer.")
    require_vacant(out)
    with staged(out) as draft:
        draft.mkdir()
        try:
            writers[format](vlm, edit, draft)
        except SafetensorError as error:
            raise HimeError(f"Cannot write {out}: {first_line(error)}") from error
        vlm.save_processor(draft)
        (draft / "README.md").write_text(model_card(edit, format), encoding="utf-8")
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


def _write_adapter(vlm: VLM, edit: Edit, folder: Path) -> None:
    names = {module: name for name, module in vlm.model.named_modules()}
    weights, tensors, targets = vlm.checkpoint.weights(), {}, []
    for site, (_, key) in _locate(vlm, edit).items():
        b, a = edit.factors[site].delta(weights[key])
        _require_finite(torch.cat([b.T, a], dim=1), site)
        targets.append(names[linear_map(vlm.layers, site)[1]])
        tensors[f"base_model.model.{targets[-1]}.lora_A.weight"] = pad(a, (0, 0, 0, edit.rank - len(a))).contiguous()
        tensors[f"base_model.model.{targets[-1]}.lora_B.weight"] = pad(b, (0, edit.rank - len(a))).contiguous()
    write_weights(tensors, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": vlm.name,
        "r": edit.rank,
        "lora_alpha": edit.rank,  # a scale of 1: each layer's strength is already in its matrices
        "target_modules": targets,
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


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
