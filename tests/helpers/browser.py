"""Starting `python app.py` and driving it in Chromium."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[2]
LOOPBACK_ONLY = ["--disable-background-networking", "--no-proxy-server"]
LOOPBACK_ONLY += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
expect.set_options(timeout=120_000)  # the first caption may wait for a download


@contextmanager
def running_app(*options, root=ROOT, **environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "app.py", "--port", str(port), *map(str, options)]
    with subprocess.Popen(command, cwd=root, env=os.environ | environment) as process:
        try:
            for _ in range(1200):
                with socket.socket() as client:
                    if process.poll() is not None or client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            assert process.poll() is None
            yield f"http://127.0.0.1:{port}"
        finally:
            for worker in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
                worker.kill()
            process.kill()


@contextmanager
def chromium():
    """The system's Chromium if there is one, else Playwright's own."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=LOOPBACK_ONLY)


def visit(browser, url, wait=True, **options):
    page = browser.new_page(**{"viewport": {"width": 1366, "height": 768}, **options})
    page.goto(url, wait_until="commit")
    expect(page.locator("#his-chart svg").first).to_be_visible()
    if wait:
        mounted(page)
    return page


def upload(page, photo):
    page.locator("#photo input[type=file]").set_input_files(photo)


def slide(page, name, value):
    page.locator(f"#{name} input[type=range]").fill(str(value))


def settled(page):
    """Wait until all captions are complete and judged."""
    expect(page.locator(".hime-cards[data-done=true]")).to_be_visible()


def shorten(page, tokens=12):
    """Short captions keep the tests quick."""
    unfold(page, "More settings")
    slide(page, "token-limit", tokens)
    expect(page.locator(".hime-link")).to_have_attribute("href", re.compile(f"tokens={tokens}&"))


def unfold(page, name):
    page.get_by_role("button", name=name).click()
    mounted(page)


def mounted(page):
    """Gradio sets the controls that it has just mounted to their first values, over anything typed in that instant."""
    page.wait_for_timeout(400)
    for _ in range(2):
        page.evaluate("new Promise((done) => requestIdleCallback(done, {timeout: 3000}))")


def in_use(page):
    return page.locator("#in-use")


def caption(page, side):
    return page.locator(f"#{side} .hime-caption")


def letters_of(text):
    """A random model writes control characters, which a browser drops."""
    return re.compile("[^a-z]*".join(["^", *re.findall("[a-z]", text), "$"]))


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()
    mounted(page)


def choose(page, dropdown, option):
    page.locator(f"#{dropdown} input").click()
    page.get_by_role("option", name=option).first.click()
