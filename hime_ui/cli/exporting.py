"""The command that saves an edit for use elsewhere: export."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import hime_core as hime
from hime_core.common import defaults
from hime_ui.cli import options as o
from hime_ui.cli.printing import print_json, say


def export(
    out: Annotated[Path, Option(help="A new or empty folder.")],
    format: Annotated[
        Literal["adapter", "lora", "merged"],
        Option(help="The smallest PEFT adapter, a LoRA adapter whatever its size, or a whole checkpoint."),
    ] = "adapter",
    model: o.Model = defaults.MODEL,
    quantize: o.Quantize = None,
    tiled: o.Tiled = False,
    profile: o.ProfilePath = None,
    method: o.MethodName = None,
    k: o.K = None,
    layers: o.Layers = None,
    strength: o.Strength = None,
    weighting: o.Weights = None,
    pairs: o.Pairs = None,
    target: o.Targets = None,
    sink: o.Sinks = None,
    paper: o.Paper = False,
    as_json: o.Json = False,
) -> None:
    """Save the edit in a form that needs none of this package."""
    chosen = o.edit_options(locals())
    vlm, fitted = o.open_model(model, quantize, tiled, profile)
    edit = fitted.edit(**chosen)
    hime.export(vlm, edit, out, format)
    if as_json:
        print_json({"out": str(out), "format": format, "setting": edit.setting.model_dump()})
    else:
        say(f"Wrote {out}: {edit.label}")
