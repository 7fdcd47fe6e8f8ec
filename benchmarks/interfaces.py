"""Time what a user waits for on the page, in Chromium, and on the command line."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hime_core.files import ASSETS
from tests.browser import chromium, running_app, upload, visit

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


def time_page(page: Any) -> None:
    for job, photo in [
        ("first comparison, while the models load", ASSETS / "examples" / "cat.jpg"),
        ("new photo", _PHOTO),
    ]:
        with timing(f"page: {job}, marks included"):
            upload(page, photo)
            page.locator("#status [data-setting]").wait_for(timeout=120_000)
        if photo != _PHOTO:
            page.locator("#photo").get_by_label("Remove Image").click()
            page.locator("#status [data-setting]").wait_for(state="detached")
    for job in ("new", "known"):
        moves = []
        for k in (10, 21, 30, 12, 25):
            moves.append(page.evaluate(_MOVE, k))
            page.wait_for_timeout(500)
        plot, caption = map(statistics.median, zip(*moves, strict=True))
        print(f"| page: slider to a {job} caption | {caption:.2f} |\n| page: the plot, in those moves | {plot:.2f} |")


def main() -> None:
    print("| job | seconds |\n|---|---|")
    for arguments in (["--help"], ["compare", str(_PHOTO)]):
        with timing(f"`hime {arguments[0]}`"):
            subprocess.run([sys.executable, "-m", "hime_ui", *arguments], check=True, capture_output=True)
    with chromium() as browser:
        start = time.perf_counter()
        with running_app() as url:
            page = visit(browser, url)
            print(f"| page: start to a usable page | {time.perf_counter() - start:.2f} |")
            time_page(page)


if __name__ == "__main__":
    main()
