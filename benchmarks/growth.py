"""Time and peak memory of the commands as the photos grow, each from a cold feature cache."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer

from hime_core.common import defaults

SIZES = [16, 160]


def measure(photos: int, *arguments: object) -> None:
    command = [sys.executable, "-m", "hime_ui", *map(str, arguments), "--limit", str(photos)]
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        process = subprocess.Popen(command, env=os.environ | {"HIME_CACHE": cache}, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    peak = usage.ru_maxrss * 1024 / 1e9
    print(f"| `hime {arguments[0]}` | {photos} | {seconds:.0f} | {seconds / photos:.2f} | {peak:.1f} |", flush=True)


def main(fitting: Path, held_out: Path, model: str = defaults.MODEL, photos: list[int] = SIZES) -> None:
    """FITTING and HELD_OUT are labelled datasets with no photo in common."""
    print("| command | photos | seconds | a photo | peak memory, GB |\n|---|---|---|---|---|")
    for count in photos:
        with tempfile.TemporaryDirectory() as scratch:
            profile, run = Path(scratch) / "profile.safetensors", Path(scratch) / "run"
            measure(count, "fit", fitting, "--model", model, "--out", profile)
            measure(count, "evaluate", "chair", held_out, "--model", model, "--profile", profile, "--out", run)


if __name__ == "__main__":
    typer.run(main)
