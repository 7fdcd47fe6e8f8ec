"""LLaVA-Bench against a stand-in judge on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from conftest import write_lines

from hime_core.evaluation.judge import ATTEMPTS, KEY_VARIABLE, Judge, parse_grades
from hime_core.evaluation.llava_bench import LlavaBench

KEY = "secret-key-123"


def grades(first, second):
    return json.dumps(
        {"first": {"accuracy": first, "detailedness": 5}, "second": {"accuracy": second, "detailedness": 5}}
    )


class StandIn(BaseHTTPRequestHandler):
    """Limits every third request. Likes whichever answer comes first by a point, and "good" ones by three."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        text = request["messages"][0]["content"][0]["text"]
        if self.headers["Authorization"] != f"Bearer {KEY}":
            return self.reply(401, {"error": {"message": f"bad key: {self.headers['Authorization']}"}})
        if len(self.server.requests) % 3 == 1:
            return self.reply(429, {"error": {"message": "slow down"}})
        first, second = (4 + 3 * (f"[{place} answer]\ngood" in text) for place in ("First", "Second"))
        content = "Both deserve 7 or 8." if "baffling" in text else grades(first + 1, second)
        return self.reply(200, {"choices": [{"message": {"role": "assistant", "content": content}}]})

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with HTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def questions(held_out_file, tmp_path):
    texts = ["What is this?", "Where is this?", "A baffling question?"]
    lines = [
        {"question_id": n, "image": str(held_out_file.parent / f"photo{n}.png"), "text": text}
        for n, text in enumerate(texts)
    ]
    return write_lines(tmp_path / "questions.jsonl", lines)


def test_both_orders_are_judged_failures_counted_and_nothing_asked_twice(server, questions, tmp_path):
    arms = {"original": dict.fromkeys("012", "poor"), "edited": dict.fromkeys("012", "good")}
    for _ in range(2):
        original, edited = LlavaBench(questions, Judge(server.url, "judge", tmp_path / "verdicts")).score(arms).arms
        assert (original.scores["accuracy"], edited.scores["accuracy"]) == (4.5, 7.5)
        assert (edited.scores["judge_failures"], edited.verdict) == (1, "better")
        assert len(server.requests) == (4 + 2 * ATTEMPTS) * 3 // 2
    text, image = server.requests[0]["messages"][0]["content"]
    assert "What is this?" in text["text"]
    assert image["image_url"]["url"].startswith("data:image/jpeg;base64,")


def test_the_key_is_never_written_down(cli, tiny, server, questions, tmp_path, monkeypatch):
    out = tmp_path / "run"
    run = ["evaluate", "llava-bench", questions, "--out", out, *tiny, "--max-new-tokens", 4]
    run += ["--judge-url", server.url, "--judge-model", "judge"]
    monkeypatch.setenv(KEY_VARIABLE, f"wrong-{KEY}")
    error = cli(*run, fails=True)
    assert "401" in error
    assert KEY not in error
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    assert "no well-formed verdict" in cli(*run)
    assert not any(KEY.encode() in file.read_bytes() for file in out.iterdir())


@pytest.mark.parametrize(
    "reply", ["", "7 8", grades(11, 5), grades("7", 5), grades(7, None), f"I think {grades(7, 5)}"]
)
def test_malformed_verdicts_are_not_guessed_at(reply):
    assert parse_grades(reply) is None


def test_a_fenced_verdict_is_read():
    assert parse_grades(f"```json\n{grades(7, 5)}\n```").first.accuracy == 7
