"""Opening a benchmark with known right answers by its name."""

from pathlib import Path
from typing import Literal

from hime_core.common import defaults
from hime_core.data.datasets import read_dataset
from hime_core.evaluation.benchmark import Benchmark
from hime_core.evaluation.chair import Chair
from hime_core.evaluation.mme import Mme
from hime_core.evaluation.pope import Pope
from hime_core.evaluation.pope_questions import Sampling
from hime_core.objects.official import read_vocabulary

BenchmarkName = Literal["chair", "pope", "mme", "llava-bench"]  # the last needs a judge, and is opened with it


def open_benchmark(
    name: str,
    data: Path,
    images: Path | None = None,
    limit: int | None = None,
    *,
    synonyms: Path | None = None,
    prompt: str = defaults.PROMPT,
    sampling: Sampling = "adversarial",
    any_noun: bool = True,
) -> Benchmark:
    if name == "chair":
        vocabulary = read_vocabulary(synonyms)
        samples = read_dataset(data, images, vocabulary=vocabulary, limit=limit)
        return Chair(samples, data.name, vocabulary=vocabulary, prompt=prompt, any_noun=any_noun)
    return (Pope.read(data, images, sampling) if name == "pope" else Mme.read(data)).first(limit).with_photos()
