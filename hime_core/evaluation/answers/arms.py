"""From answer files to arms that answer the same questions."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hime_core.common.errors import HimeError
from hime_core.common.text import encodable
from hime_core.engine.arms import ORIGINAL
from hime_core.evaluation.benchmark import Benchmark
from hime_core.evaluation.layouts import Choices, Row
from hime_core.evaluation.manifest import MANIFEST, Manifest
from hime_core.evaluation.results import ANSWERS, Results


def read_arms(paths: Sequence[Path], read: Callable[[Path], list[Row]], choices: Choices) -> dict[str, list[Row]]:
    """An arm for each file, or for each `arm` in a file that names them, as a run folder's answers do."""
    arms: dict[str, list[Row]] = {}
    distinct = len({path.name for path in paths}) == len(paths)
    for number, path in enumerate(paths, start=1):
        name = path.name if distinct else str(path) if path not in paths[: number - 1] else f"{path} ({number})"
        for row in read(path / ANSWERS if (path / ANSWERS).is_file() else path):
            title = name if not row.arm else row.arm if len(paths) == 1 else f"{name}: {row.arm}"
            arms.setdefault(encodable(title), []).append(row)
    for field in choices.values():
        if not any(field in row.fields for rows in arms.values() for row in rows):
            raise HimeError(f"--field names `{field}`, which none of the files has.")
    return arms


def answered_by_all(arms: Mapping[str, Mapping[str, Row]], noun: str) -> tuple[list[str], list[str]]:
    """The keys that every arm has, in the first arm's order, and a warning for each arm that has more."""
    first, *_ = arms.values()
    shared = [key for key in first if all(key in rows for rows in arms.values())]
    if not shared:
        raise HimeError(f"{' and '.join(arms)} have no {noun} in common, so they cannot be compared.")
    return shared, [
        f"Only {len(shared)} of {len(rows)} answers of {name} are scored: the other arms lack the rest."
        for name, rows in arms.items()
        if len(rows) > len(shared)
    ]


def scored(
    benchmark: Benchmark, arms: Mapping[str, Mapping[str, Row]], warnings: Sequence[str], paths: Sequence[Path]
) -> Results:
    """`warnings` are about the files, and stand with the first arm."""
    answers = {name: {q.id: rows[q.id].reply for q in benchmark.questions} for name, rows in arms.items()}
    results = benchmark.score_against(answers, _baselines(paths, list(arms)))
    results.arms[0].warnings[:0] = dict.fromkeys(map(encodable, warnings))
    results.data = encodable(results.data)
    return results


def _baselines(paths: Sequence[Path], arms: Sequence[str]) -> Callable[[str], str]:
    """The first arm, except in one run's answers: there an arm with its own beams has the original under them."""
    folder = paths[0].parent if paths[0].name == ANSWERS else paths[0]
    if arms[0] != ORIGINAL.name or not (folder / MANIFEST).is_file():
        return lambda _: arms[0]
    manifest = Manifest.load(folder)
    return lambda arm: name if (name := manifest.baseline(arm)) in arms else arms[0]
