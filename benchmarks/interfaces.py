"""Time what a user waits for on the page, in Chromium, and on the command line."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from hime_core.common.files import ASSETS
from tests.helpers.browser import chromium, running_app, upload, visit

_PHOTO = ASSETS / "examples" / "photographer.jpg"
# Timed inside the page: from the slider's event until the plot's title, and then a finished caption, follow it.
_MOVE = """async (k) => {
    const slider = document.querySelector("#k input[type=range]"), start = performance.now();
    const until = async (done) => {
        while (!done()) await new Promise((wake) => setTimeout(wake, 5));
        return (performance.now() - start) / 1000;
    };
    slider.value = k;
    slider.dispatchEvent(new Event("input", {bubbles: true}));
    const plot = until(() => document.querySelector("#his-chart").textContent.includes(`with k = ${k}`));
    const caption = until(() => document.querySelector("#status [data-setting]")?.dataset.setting.includes(` k=${k} `));
    return [await plot, await caption];
}"""


@contextmanager
def timing(job: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"| {job} | {time.perf_counter() - start:.2f} |", flush=True)


def compare(page: Any, photo: Path) -> None:
    upload(page, photo)
    page.locator("#status [data-setting]").wait_for(timeout=120_000)


def time_page(page: Any) -> None:
    for job, photo in [
        ("first comparison, while the models load", ASSETS / "examples" / "cat.jpg"),
        ("new photo", _PHOTO),
    ]:
        with timing(f"page: {job}, marks included"):
            compare(page, photo)
        if photo != _PHOTO:
            page.locator("#photo").get_by_label("Remove Image").click()
            page.locator("#status [data-setting]").wait_for(state="detached")
    for job in ("new", "known"):
        moves = []
        for k in (5, 10, 14, 7, 12):
            moves.append(page.evaluate(_MOVE, k))
            page.wait_for_timeout(500)
        plot, caption = map(statistics.median, zip(*moves, strict=True))
        print(f"| page: slider to a {job} caption | {caption:.2f} |\n| page: the plot, in those moves | {plot:.2f} |")


def hime(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "hime_ui", *map(str, arguments)], check=True, capture_output=True)


def time_usual(browser: Any) -> None:
    for arguments in (["--help"], ["compare", str(_PHOTO)]):
        with timing(f"`hime {arguments[0]}`"):
            hime(*arguments)
    start = time.perf_counter()
    with running_app() as url:
        page = visit(browser, url)
        print(f"| page: start to a usable page | {time.perf_counter() - start:.2f} |")
        time_page(page)


def time_wide(browser: Any, data: Path, profile: Path) -> None:
    """A first comparison, loading included, under each of the costly options."""
    hime("fit", data, "--limit", 2, "--tiled", "--no-grounded", "--out", profile)
    tiled = ["--tiled", "--profile", profile]
    for job, options, slider in [
        ("512 tokens", ["--max-new-tokens", 512], "Token limit"),
        ("3 beams", ["--beams", 3], "Beams"),
        ("tiled", tiled, None),
    ]:
        with timing(f"`hime compare`, {job}"):
            hime("compare", _PHOTO, *options)
        with running_app(*([] if slider else tiled)) as url:
            page = visit(browser, url)
            if slider:
                page.get_by_role("button", name="More settings").click()
                page.get_by_label(f"range slider for {slider}").fill(str(options[1]))
            with timing(f"page: {job}"):
                compare(page, _PHOTO)
            page.close()


def main(wide: Path | None = None) -> None:
    """With --wide DATA, a labelled dataset to fit a tiled profile on, time the costly options instead."""
    print("| job | seconds |\n|---|---|")
    with chromium() as browser, tempfile.TemporaryDirectory() as scratch:
        if wide:
            time_wide(browser, wide, Path(scratch) / "tiled.safetensors")
        else:
            time_usual(browser)


if __name__ == "__main__":
    typer.run(main)
