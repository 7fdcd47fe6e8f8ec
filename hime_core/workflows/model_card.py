"""The README that goes with an exported edit."""

from hime_core.editing.edit import Edit
from hime_core.evaluation.chair import METRICS
from hime_core.methods import find_method


def model_card(edit: Edit, format: str) -> str:
    model, setting = edit.model, edit.setting
    base = f"base_model: {model.name}\n" if model.revision else ""  # the Hub takes no folder as a base model
    notes = find_method(setting.method).description.replace("this project's", "HIME Studio's")
    rank = max(16, 1 << (edit.rank - 1).bit_length())  # vLLM takes powers of two, and 16 unless it is told
    serving = f"- To serve it with vLLM, pass `--enable-lora --max-lora-rank {rank}`.\n"
    return f"""---
{base}library_name: {"peft" if format == "lora" else "transformers"}
pipeline_tag: image-text-to-text
---

# {model.name.rpartition("/")[2]}, edited against object hallucination

{"A LoRA adapter" if format == "lora" else "A merged checkpoint"} made by HIME Studio with `{setting.method}` ({notes}).
The base model's licence applies.

- Setting: `{edit.label}`. Layers count from 0, and the range is half-open.
- Base model: `{model.name}`, revision `{model.revision or "unknown"}`.
- Image settings: `{model.image_settings or "the processor's own"}`. The processor in this folder has them.
{serving if format == "lora" else ""}
## Measured effect

{_scores(edit)}
"""


def _scores(edit: Edit) -> str:
    if (measured := edit.measured) is None:
        return "This setting has not been measured. Run `hime evaluate` before you rely on it."
    rows = [
        f"| {metric.title} | {measured.original[name]:.1f} | {measured.edited[name]:.1f} |"
        for name, metric in METRICS.items()
        if measured.original.get(name) is not None and measured.edited.get(name) is not None
    ]
    return "\n".join(
        [
            f"On the {measured.photos} photos that chose it, so a little flattering. Verdict: {measured.verdict}.\n",
            "| measure | original | edited |\n|---|---|---|",
            *rows,
        ]
    )
