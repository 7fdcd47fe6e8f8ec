"""Time what a user waits for on the page, in Chromium, and on the command line."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import typer

from hime_core.common.files import ASSETS
from tests.helpers.browser import chromium, running_app, slide, unfold, upload, visit

_PHOTO = ASSETS / "examples" / "photographer.jpg"


@contextmanager
def timing(job: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"| {job} | {time.perf_counter() - start:.2f} |", flush=True)


def compare(page: Any, photo: Path) -> None:
    """Upload a photo, and wait until its captions are marked."""
    if (remove := page.locator("#photo").get_by_label("Remove Image")).count():
        remove.click()
        page.locator(".hime-card").first.wait_for(state="detached")
    start = time.perf_counter()
    upload(page, photo)
    page.locator("#original .hime-caption", has_text=re.compile(r"\w")).wait_for(timeout=120_000)
    print(f"| page: {photo.name}, first words | {time.perf_counter() - start:.2f} |")
    page.locator(".hime-cards[data-done=true]").wait_for(timeout=120_000)
    print(f"| page: {photo.name}, three captions with their marks | {time.perf_counter() - start:.2f} |")


def time_page(page: Any, photos: int) -> None:
    """The first photo also waits for the model."""
    for photo in sorted((ASSETS / "examples").glob("*.jpg"))[:photos]:
        compare(page, photo)
    for place in (0, -1):
        job = f"page: a click on the {'last' if place else 'first'} marked word"
        with timing(f"{job}, until all is shown"):
            with timing(f"{job}, until its map is shown"):
                page.locator("#original .hime-caption mark").nth(place).click()
                page.locator(".hime-map").wait_for()
            page.locator(".hime-why .hime-plot").wait_for()
        page.get_by_role("button", name="Close").click()
        page.locator(".hime-why").wait_for(state="detached")
    for job, k in (("new", 8), ("known", 15)):
        with timing(f"page: slider to a {job} caption"):
            slide(page, "k", k)
            page.locator(f".hime-cards[data-done=true] #edited[data-setting*=' k={k} ']").wait_for(timeout=120_000)
    (app,) = (child for child in psutil.Process().children() if "app.py" in child.cmdline())
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{app.pid}/status").read_text())
    print(f"| page: peak memory of the app, GB | {int(peak[1] if peak else 0) * 1024 / 1e9:.2f} |")


def hime(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "hime_ui", *map(str, arguments)], check=True, capture_output=True)


def time_usual(browser: Any, photos: int) -> None:
    for arguments in (["--help"], ["compare", str(_PHOTO)]):
        with timing(f"`hime {arguments[0]}`"):
            hime(*arguments)
    start = time.perf_counter()
    with running_app() as url:
        print(f"| page: start until it is served | {time.perf_counter() - start:.2f} |")
        with timing("page: opened, until the first comparison shows"):
            page = visit(browser, url, wait=False)
        time_page(page, photos)
        page.close()
        with timing("page: the same, once the model has loaded"):
            visit(browser, url, wait=False)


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
                unfold(page, "More settings")
                page.get_by_label(f"range slider for {slider}").fill(str(options[1]))
            with timing(f"page: {job}"):
                compare(page, _PHOTO)
            page.close()


def main(wide: Path | None = None, photos: int = 3) -> None:
    """With --wide DATA, a labelled dataset to fit a tiled profile on, time the costly options instead."""
    print("| job | seconds |\n|---|---|")
    with chromium() as browser, tempfile.TemporaryDirectory() as scratch:
        if wide:
            time_wide(browser, wide, Path(scratch) / "tiled.safetensors")
        else:
            time_usual(browser, photos)


if __name__ == "__main__":
    typer.run(main)
