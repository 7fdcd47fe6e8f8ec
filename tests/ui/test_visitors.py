"""Several clients of the `/compare` endpoint at once, against an app in this process."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
import torch
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError

import hime_core as hime
from hime_core.common.files import ASSETS
from hime_core.common.progress import heartbeat
from hime_ui.page import clients, gate, model_pool
from hime_ui.page.background import SHORT_JOBS
from hime_ui.page.model_pool import Loading, ModelPool
from hime_ui.page.server import build, launch
from hime_ui.page.studio import Studio


@pytest.fixture(scope="module")
def url(tiny_folder, profile_file, detector_folder):
    page, _ = build(
        Studio(ModelPool(Loading(None, False, str(detector_folder))), str(tiny_folder), profile_file, local=False)
    )
    yield launch(page, local=False, server_name="127.0.0.1", quiet=True)
    page.close()


def compare(client, sample, **setting):
    return client.predict(handle_file(sample.image), setting, max_new_tokens=6, api_name="/compare")


def test_eight_clients_get_what_each_would_alone_and_memory_stays_flat(url, vlm, profile, samples):
    def visit(number, rounds):
        client, sample = Client(url, verbose=False), samples[number]
        client.submit(handle_file(sample.image), {"method": "random"}, api_name="/compare").cancel()
        answers = [
            compare(client, sample, method="random", k=1 + number + step, weighting="uniform") for step in rounds
        ]
        client.close()
        return answers

    def memory_after(rounds):
        with ThreadPoolExecutor(8) as pool:
            visits = list(pool.map(visit, range(8), [rounds] * 8))
        for number, answers in enumerate(visits):
            photo, original = samples[number].image, vlm.caption(samples[number].image, max_new_tokens=6)
            for step, answer in zip(rounds, answers, strict=True):
                edit = profile.edit("random", k=1 + number + step, weighting="uniform")
                assert answer["original"]["text"] == original
                assert answer["edited"]["text"] == vlm.caption(photo, edit=edit, max_new_tokens=6)
        gc.collect()
        return psutil.Process().memory_info().rss

    warm = memory_after(range(3))
    assert memory_after(range(12)) - warm < 100 * 2**20


def test_the_app_survives_running_out_of_memory_and_explains_mistakes(url, samples, monkeypatch):
    client = Client(url, verbose=False)
    monkeypatch.setattr(model_pool, "compare", lambda *arguments, **options: torch.empty(2**50))
    with pytest.raises(AppError, match="ran out of memory"):
        compare(client, samples[0])
    monkeypatch.setattr(model_pool, "compare", hime.compare)
    for setting, cause in [
        ({"method": "random", "k": 99}, "holds 32"),
        ({"layers": "2:1"}, "holds no layer"),
        ({"rank": 1}, "some of"),
    ]:
        with pytest.raises(AppError, match=cause):
            compare(client, samples[0], **setting)
    assert compare(client, samples[0])["original"]["text"]


def uploaded(url, photo):
    (path,) = httpx.post(f"{url}gradio_api/upload", files={"files": (photo.name, photo.read_bytes())}).json()
    return path


def join(url, session, photo, prompt="Describe."):
    """Queue a comparison as a script would, without listening for its answer."""
    index = next(d["id"] for d in config(url)["dependencies"] if d["api_name"] == "compare")
    body = {"fn_index": index, "session_hash": session, "data": [photo, {}, prompt, "", 4, 1]}
    return httpx.post(f"{url}gradio_api/queue/join", json=body)


@cache
def config(url):
    return httpx.get(f"{url}config").json()


def test_no_input_takes_a_file_that_was_not_uploaded(url, samples, tmp_path):
    own, secret = Path(uploaded(url, samples[0].image)), samples[1].image
    (link := own.with_name(f"{tmp_path.name}.png")).unlink(missing_ok=True)
    link.symlink_to(secret)
    climbing = f"{own.parent}{'/..' * len(own.parts)}{secret}"
    replies = set()
    for path in [secret, secret.with_name("missing.png"), climbing, link, own.parent, "app.py", f"{url}favicon.ico"]:
        for file in ({"path": str(path)}, {"path": str(path), "meta": {"_type": "gradio.FileData"}, "is_stream": True}):
            for route, body in [
                ("queue/join", {"fn_index": 0, "session_hash": "a", "data": [None, [file]]}),
                ("run/predict", {"fn_index": 0, "session_hash": "a", "data": [file]}),
                ("call/compare", {"data": [file]}),
                ("call/v2/compare", {"photo": file}),
            ]:
                reply = httpx.post(f"{url}gradio_api/{route}", json=body)
                replies.add((reply.status_code, reply.json()["detail"]))
    assert replies == {(403, "Only uploaded files and the example photos can be used.")}
    for route in (f"file={secret}", f"file={url}favicon.ico", "deep_link?session_hash=a"):
        assert httpx.get(f"{url}gradio_api/{route}").status_code == 403


def test_uploads_and_examples_can_be_named_over_plain_http(url, samples):
    for path in (uploaded(url, samples[0].image), str(ASSETS / "examples" / "cat.jpg")):
        call = httpx.post(f"{url}gradio_api/call/compare", json={"data": [{"path": path}, {}, "Hi", "", 4, 1]}).json()
        assert '"mentions"' in httpx.get(f"{url}gradio_api/call/compare/{call['event_id']}", timeout=60).text


def test_large_requests_and_too_many_uploads_are_refused(url, samples, monkeypatch):
    assert join(url, "a", None, "x" * gate.SHARED_REQUEST_BYTES).status_code == 413
    monkeypatch.setattr(gate, "SHARED_UPLOAD_BYTES", 10**5)
    elsewhere = {"X-Forwarded-For": "9.9.9.9"}  # only a header, as a proxy would add it
    send = partial(httpx.post, f"{url}gradio_api/upload", files={"files": ("a.png", bytes(60_000))}, headers=elsewhere)
    assert [send().status_code for _ in range(2)] == [200, 413]


@pytest.fixture
def held(monkeypatch):
    """Each comparison notes its prompt when it starts, and goes on only once it is given a permit."""
    jobs = SimpleNamespace(started=[], ended=[], permits=threading.Semaphore(0))

    def write(*arguments, **options):
        jobs.started.append(options["prompt"])
        try:
            while not jobs.permits.acquire(timeout=0.02):
                heartbeat()
            return hime.compare(*arguments, **options)
        finally:
            jobs.ended.append(options["prompt"])

    monkeypatch.setattr(model_pool, "compare", write)
    yield jobs
    jobs.permits.release(1000)
    until(lambda: not waiting())


def waiting():
    return len(SHORT_JOBS._waiting)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("sessions", [1, 50])
def test_a_flood_neither_blocks_the_page_nor_keeps_another_visitor_waiting(url, samples, held, monkeypatch, sessions):
    monkeypatch.setattr(clients, "_SECONDS_TO_OPEN_A_STREAM", 600)
    photo = {"path": uploaded(url, samples[0].image)}
    for number in range(50):
        join(url, f"flood-{number % sessions}", photo, "Flood.")
    until(lambda: waiting() == 49)
    assert httpx.get(url, timeout=30).status_code == 200  # while none of the flood can end
    join(url, "visitor", photo, "Visitor.")
    until(lambda: waiting() == 50)
    held.permits.release(2)
    until(lambda: len(held.started) == 3)
    assert "Visitor." in held.started
    monkeypatch.setattr(clients, "_SECONDS_TO_OPEN_A_STREAM", 0)  # none of them ever listened
    until(lambda: not waiting() and len(held.ended) == len(held.started))
    assert len(held.started) == 3


def test_work_stops_when_its_client_hangs_up(url, samples, held, monkeypatch):
    monkeypatch.setattr(clients, "_SECONDS_TO_OPEN_A_STREAM", 600)
    for _ in range(3):
        join(url, "leaver", {"path": uploaded(url, samples[0].image)})
    with httpx.stream("GET", f"{url}gradio_api/queue/data?session_hash=leaver"):
        until(lambda: held.started and waiting() == 2)
    until(lambda: held.ended and not waiting())
    assert len(held.started) == 1
