"""The README that goes with an exported edit."""

from typing import Any

from hime_core.editing.edit import Edit
from hime_core.evaluation.any_noun import ALL_NOUNS, OTHER_NOUNS
from hime_core.evaluation.chair import METRICS
from hime_core.methods import find_method

_KINDS = {"LORA": "A LoRA adapter", "IA3": "An IA3 adapter"}
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)  # 16 unless it is told


def model_card(edit: Edit, adapter: dict[str, Any] | None) -> str:
    """`adapter` is PEFT's configuration, and None for a merged checkpoint."""
    model, setting = edit.model, edit.setting
    base = f"base_model: {model.name}\n" if model.revision else ""  # the Hub takes no folder as a base model
    notes = find_method(setting.method).description.replace("this project's", "HIME Studio's")
    kind = _KINDS[adapter["peft_type"]] if adapter else "A merged checkpoint"
    return f"""---
{base}library_name: {"peft" if adapter else "transformers"}
pipeline_tag: image-text-to-text
---

# {model.name.rpartition("/")[2]}, edited against object hallucination

{kind} made by HIME Studio with `{setting.method}` ({notes}).
The base model's licence applies.

- Setting: `{edit.label}`. Layers count from 0, and the range is half-open.
- Base model: `{model.name}`, revision `{model.revision or "unknown"}`.
- Image settings: `{model.image_settings or "the processor's own"}`. The processor in this folder has them.
{_serving(adapter.get("r")) if adapter else ""}
## Measured effect

{_scores(edit)}
"""


def _serving(rank: int | None) -> str:
    if rank is None:
        return "- Load it with `peft.PeftModel.from_pretrained`. For vLLM or llama.cpp, export it merged.\n"
    if allowed := next((limit for limit in _VLLM_RANKS if limit >= rank), None):
        return f"- To serve it with vLLM, pass `--enable-lora --max-lora-rank {allowed}`.\n"
    return f"- Its rank, {rank}, is more than vLLM takes. For vLLM, export it merged, or with a lower k.\n"


def _scores(edit: Edit) -> str:
    if (measured := edit.measured) is None:
        return "This setting has not been measured. Run `hime evaluate` before you rely on it."
    rows = [
        f"| {metric.title} | {measured.original[name]:.1f} | {measured.edited[name]:.1f} |"
        for name, metric in (METRICS | ALL_NOUNS | OTHER_NOUNS).items()
        if measured.original.get(name) is not None and measured.edited.get(name) is not None
    ]
    return "\n".join(
        [
            f"On the {measured.photos} photos that chose it, so a little flattering, at {measured.tokens} tokens. "
            f"Verdict: {measured.verdict}." + "".join(f" It missed a guard: {loss}." for loss in edit.losses) + "\n",
            "| measure | original | edited |\n|---|---|---|",
            *rows,
        ]
    )
