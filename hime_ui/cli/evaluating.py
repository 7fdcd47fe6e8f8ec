"""Commands that measure edits: evaluate and sweep."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import hime_core as hime
from hime_core.common import defaults, distributed
from hime_core.common.errors import HimeError
from hime_core.common.text import printable
from hime_core.engine.arms import Arm
from hime_core.engine.values import check_decoding
from hime_core.evaluation.benchmark import Benchmark
from hime_core.evaluation.catalogue import BenchmarkName, open_benchmark
from hime_core.evaluation.pope_questions import Sampling
from hime_core.methods import PAPER
from hime_ui.cli import options as o
from hime_ui.cli.printing import print_results

if TYPE_CHECKING:
    from hime_core import VLM, Edit, Profile

Out = Annotated[Path, Option(help="The run folder. Naming it again resumes the run, or adds edits to it.")]
Tokens = Annotated[
    int | None,
    Option(help="By default 64; 16 for pope and 1,024 for llava-bench.", callback=o.checked_by(check_decoding)),
]
AnyNoun = Annotated[bool, Option(help="For chair, have the checker judge the nouns that labels do not cover.")]
BatchSize = Annotated[int, Option(min=1, help="The most questions answered between two saves.")]


def evaluate(
    benchmark: Annotated[BenchmarkName, Argument()],
    data: Annotated[Path, Argument(help="A dataset, a folder of photos, an official question file, or MME's folder.")],
    out: Out,
    images: o.Images = None,
    limit: o.Limit = None,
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
    edit: Annotated[
        list[str] | None, Option(help='Another arm, such as "nullu k=8", "vcd alpha=2" or "grounded dola"; repeatable.')
    ] = None,
    prompt: o.Prompt = defaults.PROMPT,
    max_new_tokens: Tokens = None,
    beams: o.Beams = None,
    batch_size: BatchSize = defaults.BATCH_SIZE,
    synonyms: o.Synonyms = None,
    any_noun: AnyNoun = True,
    checker: o.CheckerName = None,
    checker_profile: o.CheckerProfile = None,
    sampling: Annotated[Sampling, Option(help="How pope picks absent objects from a dataset.")] = "adversarial",
    judge_url: Annotated[str | None, Option(help="For llava-bench; the key is read from HIME_JUDGE_API_KEY.")] = None,
    judge_model: Annotated[str | None, Option(help="The judge's name at that endpoint.")] = None,
    as_json: o.Json = False,
) -> None:
    """Run a benchmark for the original and one or more edits, with intervals and a report."""
    chosen = o.edit_options(locals())
    if benchmark == "llava-bench":
        if not (judge_url and judge_model):
            raise HimeError("llava-bench needs a judge: give --judge-url and --judge-model.")
        from hime_core.evaluation.judge import Judge
        from hime_core.evaluation.llava_bench import LlavaBench

        opened = (
            LlavaBench(data, Judge(judge_url, judge_model, out / "verdicts.jsonl"), images).first(limit).with_photos()
        )
    else:
        opened = open_benchmark(
            benchmark, data, images, limit, synonyms=synonyms, prompt=prompt, sampling=sampling, any_noun=any_noun
        )
    vlm, fitted = o.open_model(model, quantize, tiled, profile)
    edits = [Arm.of(fitted.edit(**chosen))] if chosen or not edit else []
    edits += [fitted.arm(text) for text in edit or ()]
    beams = o.beams_for(vlm, beams, paper)
    judge = hime.Checker(*o.judging_model(vlm, fitted, checker, checker_profile), None, persist=True)
    decoding = {"max_new_tokens": max_new_tokens, "num_beams": beams, "batch_size": batch_size}
    _run(vlm, fitted, opened, out, edits, as_json, checker=judge, **decoding)


def sweep(
    data: o.Data,
    out: Out = Path("runs/sweep"),
    images: o.Images = None,
    limit: o.Limit = None,
    model: o.Model = defaults.MODEL,
    quantize: o.Quantize = None,
    tiled: o.Tiled = False,
    profile: o.ProfilePath = None,
    method: Annotated[str, Option(help="The method to sweep, around its published setting.")] = PAPER,
    k: Annotated[list[int] | None, Option("--k", help="Repeatable; by default 2, 5, 10 and 32.")] = None,
    layers: Annotated[list[str] | None, Option(help="Repeatable; by default the paper's four ranges, scaled.")] = None,
    strength: o.Strength = None,
    weighting: o.Weights = None,
    pairs: o.Pairs = None,
    target: o.Targets = None,
    sink: o.Sinks = None,
    prompt: o.Prompt = defaults.PROMPT,
    max_new_tokens: Tokens = None,
    beams: o.Beams = None,
    batch_size: BatchSize = defaults.BATCH_SIZE,
    synonyms: o.Synonyms = None,
    any_noun: AnyNoun = True,
    as_json: o.Json = False,
) -> None:
    """The paper's ablations on CHAIR: k by layers, HIS against uniform weighting, and Nullu and random as controls."""
    chair = open_benchmark("chair", data, images, limit, synonyms=synonyms, prompt=prompt, any_noun=any_noun)
    from hime_core.workflows.sweep import sweep_edits

    vlm, fitted = o.open_model(model, quantize, tiled, profile)
    fixed = {"strength": strength, "weighting": weighting, "pairs": pairs, "target": target, "sink": sink}
    edits = sweep_edits(fitted, method, k or (), layers or (), **fixed)
    beams = o.beams_for(vlm, beams, paper=False)
    _run(vlm, fitted, chair, out, edits, as_json, max_new_tokens=max_new_tokens, num_beams=beams, batch_size=batch_size)


def _run(
    vlm: "VLM",
    profile: "Profile",
    benchmark: Benchmark,
    out: Path,
    edits: Sequence["Edit | Arm"],
    as_json: bool,
    **decoding: Any,
) -> None:
    from hime_ui.report import write_run_report

    results = hime.evaluate(vlm, profile, benchmark, out, edits, **decoding)
    if distributed.is_main():
        print(printable(f"Report: {write_run_report(results, out)}"), file=sys.stderr)
    print_results(results, as_json)
