"""The fastest peer on a CPU: llama.cpp's server, with the files that docs/usage.md says how to make."""

import base64
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import torch
import typer

import hime_core as hime
from hime_core.common import defaults
from hime_core.engine.forcing import log_probabilities, read_reply
from hime_core.engine.values import Decoding
from hime_ui.page import examples

_SECONDS_TO_START = 60


@contextmanager
def serving(model: Path, tower: Path, decoding: Decoding) -> Iterator[Callable[[Path], str]]:
    """Yields a function that captions a photo twice in one batch, and returns the first.

    llama.cpp cannot give each row its own weights. So both rows have the same, and share their prompt, in its favour.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--port", port, "--parallel", 2, "--ctx-size", 4096, "--threads", torch.get_num_threads()]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def caption(photo: Path) -> str:
        image = {"url": "data:image/jpeg;base64," + base64.b64encode(photo.read_bytes()).decode()}
        content: list = [{"type": "image_url", "image_url": image}, {"type": "text", "text": decoding.prompt}]
        answer = client.chat.completions.create(
            model="",
            messages=[{"role": "user", "content": content}],
            max_tokens=decoding.max_new_tokens,
            temperature=0,
            n=2,
        )
        return (answer.choices[0].message.content or "").strip()

    command = ["llama-server", "--model", model, "--mmproj", tower, *options]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(_SECONDS_TO_START):
                with suppress(openai.APIError):
                    client.models.list()
                    break
                time.sleep(1)
            yield caption
        finally:
            server.kill()


@torch.no_grad()
def main(tower: Path, gguf: list[Path], model: str = defaults.MODEL) -> None:
    """For each GGUF file: by how many nats its caption of each example is likelier under the edit than without it."""
    vlm, photos = hime.load(model), [Path(path) for path in examples.PATHS.values()]
    edit = hime.shipped_profile(vlm.identity).edit()

    def log_probability(photo: Path, text: str, edit: hime.Edit | None) -> float:
        query, ids = vlm.encode(photo), vlm.answer_ids(text)
        with vlm.editing([edit]):
            return float(log_probabilities(vlm, read_reply(vlm, query, ids[:-1]))[range(len(ids)), ids].sum())

    for file in gguf:
        with serving(file, tower, Decoding()) as caption:
            written = {photo: caption(photo) for photo in photos}
        gains = [log_probability(*pair, edit) - log_probability(*pair, None) for pair in written.items()]
        print(file.name, *(f"{gain:+.1f}" for gain in gains))


if __name__ == "__main__":
    typer.run(main)
