"""Several clients of the `/compare` endpoint at once, against an app in this process."""

import gc
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError

from hime_core.comparison import write_captions
from hime_ui.page import shelf
from hime_ui.page.server import build
from hime_ui.page.shelf import Loading, Shelf
from hime_ui.page.studio import Studio


@pytest.fixture(scope="module")
def url(tiny_folder, profile_file, detector_folder):
    page = build(Studio(Shelf(Loading(None, False, str(detector_folder))), str(tiny_folder), profile_file, local=True))
    yield page.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True, ssr_mode=False)[1]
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
    assert memory_after(range(25)) - warm < 100 * 2**20


def test_the_app_survives_running_out_of_memory_and_explains_mistakes(url, samples, monkeypatch):
    client = Client(url, verbose=False)
    monkeypatch.setattr(shelf, "write_captions", lambda *arguments: torch.empty(2**50))
    with pytest.raises(AppError, match="ran out of memory"):
        compare(client, samples[0])
    monkeypatch.setattr(shelf, "write_captions", write_captions)
    for setting, cause in [({"k": 99}, "holds 32"), ({"layers": "2:1"}, "holds no layer"), ({"rank": 1}, "some of")]:
        with pytest.raises(AppError, match=cause):
            compare(client, samples[0], **setting)
    assert compare(client, samples[0])["original"]["text"]
