"""Taking an edit away: a PEFT adapter, or a checkpoint with the edit in its weights."""

import copy
import json
import shutil
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from hime_core.editing.edit import Edit, Site
from hime_core.editing.model_card import model_card
from hime_core.errors import HimeError, first_line
from hime_core.files import PathLike, staged
from hime_core.models.vlm import VLM
from hime_core.progress import Bar


def export(vlm: VLM, edit: Edit, out: PathLike, format: str = "lora") -> Path:
    """Write `edit` to a new folder, whole or not at all. It is made from the checkpoint's own, unquantised weights."""
    out = Path(out).absolute()
    writers = {"lora": _write_adapter, "merged": _write_merged}
    if format not in writers:
        raise HimeError(f"The format must be lora or merged, not {format!r}.")
    edit.model.require_same(vlm.identity)
    if not edit.factors:
        raise HimeError("This edit changes nothing: its strength is 0 in every layer.")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise HimeError(f"{out} already holds something; name a new or empty folder.")
    with staged(out) as draft:
        draft.mkdir()
        try:
            writers[format](vlm, edit, draft)
        except SafetensorError as error:
            raise HimeError(f"Cannot write {out}: {first_line(error)}") from error
        # The edit was fitted under these image settings, so the saved processor defaults to them.
        processor = copy.deepcopy(vlm.processor)
        processor.image_processor = processor.image_processor.from_dict(
            processor.image_processor.to_dict() | edit.model.image_settings
        )
        processor.save_pretrained(draft)
        (draft / "README.md").write_text(model_card(edit, format), encoding="utf-8")
    return out


def _locate(vlm: VLM, edit: Edit) -> dict[Site, tuple[Path, str]]:
    """Each edited matrix's shard and key. Names on disk differ from those in memory, and towers have MLPs too."""
    if "quantization_config" in json.loads((vlm.checkpoint.folder / "config.json").read_text(encoding="utf-8")):
        raise HimeError(f"{vlm.name} is stored quantised; export from its 16-bit checkpoint.")
    keys = []
    for shard in vlm.checkpoint.shards:
        with safe_open(shard, "pt") as file:
            keys += [(shard, key) for key in file.keys() if "vision" not in key and "visual" not in key]  # noqa: SIM118
    places = {}
    for site in edit.factors:
        found = [place for place in keys if place[1].endswith(f"layers.{site.layer}.mlp.{site.matrix}.weight")]
        if len(found) != 1:
            raise HimeError(f"{vlm.name} has {len(found)} tensors that could be layer {site.layer}'s {site.matrix}.")
        places[site] = found[0]
    return places


def _write_adapter(vlm: VLM, edit: Edit, folder: Path) -> None:
    names = {module: name for name, module in vlm.model.named_modules()}
    tensors, targets = {}, []
    for site, (shard, key) in _locate(vlm, edit).items():
        with safe_open(shard, "pt") as file:
            b, a = edit.delta(site, file.get_tensor(key))
        targets.append(names[getattr(vlm.layers[site.layer].mlp, site.matrix)])
        tensors[f"base_model.model.{targets[-1]}.lora_A.weight"] = a.contiguous().clone()
        tensors[f"base_model.model.{targets[-1]}.lora_B.weight"] = b.contiguous().clone()
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": vlm.name,
        "r": edit.setting.k,
        "lora_alpha": edit.setting.k,  # a scale of 1: each layer's strength is already in its matrices
        "target_modules": targets,
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


def _write_merged(vlm: VLM, edit: Edit, folder: Path) -> None:
    places = _locate(vlm, edit)
    for shard in Bar(vlm.checkpoint.shards, desc="Writing shards"):
        tensors = load_file(shard)
        for site, (home, key) in places.items():
            if home == shard:
                b, a = edit.delta(site, tensors[key])
                tensors[key] = (tensors[key].float() + b @ a).to(tensors[key].dtype)
        save_file(tensors, folder / shard.name, {"format": "pt"})
    for name in ("config.json", "generation_config.json", "model.safetensors.index.json"):
        if (vlm.checkpoint.folder / name).exists():
            shutil.copyfile(vlm.checkpoint.folder / name, folder / name)
