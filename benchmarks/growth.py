"""How each job's time grows with its input, through Python, the command line and the page. No photo is seen twice."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import typer

import hime_core as hime
from benchmarks.speed import timed
from hime_core.common import defaults
from hime_core.workflows.tune import MIN_PHOTOS
from tests.helpers.browser import chromium, open_tab, running_app, slide, unfold, visit

JOBS = ["folder", "check", "explain", "tune"]
_LONG = 3_600_000  # milliseconds


class Inputs:
    """Hands out new photos with their human captions, each lot in a folder of its own."""

    def __init__(self, data: Path, scratch: Path) -> None:
        self._samples, self._scratch = (s for s in hime.read_dataset(data) if s.captions), scratch

    def take(self, count: int) -> tuple[Path, Path]:
        """The folder, and a file of captions beside it."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        lot = islice(self._samples, count)
        lines = [json.dumps({"image": str(shutil.copy(s.image, folder)), "text": " ".join(s.captions)}) for s in lot]
        folder.with_suffix(".jsonl").write_text("\n".join(lines), encoding="utf-8")
        return folder, folder.with_suffix(".jsonl")


def command(*arguments: object) -> str:
    """Its seconds, and its peak memory."""
    start, line = time.perf_counter(), [sys.executable, "-m", "hime_ui", *map(str, arguments)]
    _, status, usage = os.wait4(subprocess.Popen(line, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), line)
    return f"{time.perf_counter() - start:.0f} ({usage.ru_maxrss * 1024 / 1e9:.1f} GB)"


def on_page(page: Any, job: str, folder: Path, captions: Path) -> float:
    if job == "folder":
        open_tab(page, "Folder")
        page.get_by_label("Or a folder on this machine").fill(str(folder))
        button, done = "Compare these photos", page.locator("#folder-csv a")
    else:
        open_tab(page, "Check")
        unfold(page, "Check a file of captions")
        page.locator("#check-files input[type=file]").set_input_files([captions, *folder.iterdir()])
        page.locator("#check-files .file-preview").wait_for()
        button, done = "Check the file", page.locator("#check-download a")
    page.get_by_role("button", name=button).click()
    return timed(done.first.wait_for, timeout=_LONG)[0]


def rows(inputs: Inputs, jobs: list[str], sizes: list[int], browser: Any, url: str) -> Iterator[list[object]]:
    vlm = hime.load()
    edit, judge = hime.shipped_profile(vlm.identity).edit(), hime.Checker(vlm, detector=hime.Detector())
    (first,) = inputs.take(1)[0].iterdir()
    hime.compare(vlm, first, edit, judge, max_new_tokens=2)  # a model's first call is slower
    in_python = {
        "folder": lambda folder, _: list(hime.compare_all(vlm, folder, edit, judge)),
        "check": lambda _, captions: list(hime.check_all(judge, hime.read_captions(captions))),
    }
    for job, size in ((job, size) for job in jobs for size in sizes):
        if job == "explain":
            (photo,), text = inputs.take(1)[0].iterdir(), "A cup stands on a table by the window. " * size + "A dog."
            python = timed(hime.explain, vlm, photo, text, "dog", edit, judge)[0]
            line = command("explain", photo, "--text", text, "--word", "dog")
            yield [f"explain, {size} sentences", f"{python:.1f}", line, ""]
        elif job == "tune":
            folder = inputs.take(count := MIN_PHOTOS * size // sizes[0])[0]
            yield [f"tune, {count} photos", "", command("tune", folder, "--out", f"{folder}.safetensors"), ""]
        else:
            python, (folder, captions) = timed(in_python[job], *inputs.take(size))[0], inputs.take(size)
            line = command("compare", folder) if job == "folder" else command("check", captions)
            page = visit(browser, url)
            page.locator("#photo").get_by_label("Remove Image").click()
            unfold(page, "More settings")
            slide(page, "token-limit", defaults.NEW_TOKENS)
            shown = on_page(page, job, *inputs.take(size))
            page.close()
            yield [f"{job}, {size} photos", f"{python:.1f}", line, f"{shown:.1f}"]


def main(data: Path, job: list[str] = JOBS, size: int = 2) -> None:
    """DATA has human captions, and no photo that the shipped profile was fitted on."""
    print("| job | Python, s | command line, s | page, s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HIME_CACHE"] = scratch
        with chromium() as browser, running_app() as url:
            for cells in rows(Inputs(data, Path(scratch)), job, [size, 10 * size], browser, url):
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    typer.run(main)
