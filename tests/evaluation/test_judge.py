"""LLaVA-Bench against a stand-in judge on loopback."""

import json
from types import SimpleNamespace

import pytest
from made_up import write_lines
from servers import serving

from hime_core import HimeError
from hime_core.evaluation.judge import ATTEMPTS, KEY_VARIABLE, Judge, parse_grades
from hime_core.evaluation.llava_bench import LlavaBench

KEY = "secret-key-123"


def grades(first, second):
    return json.dumps(
        {"first": {"accuracy": first, "detailedness": 5}, "second": {"accuracy": second, "detailedness": 5}}
    )


def completion(content):
    return 200, {"choices": [{"message": {"role": "assistant", "content": content}}]}


@pytest.fixture
def server(monkeypatch):
    """Limits every third request. Likes whichever answer comes first by a point, and "good" ones by three."""
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    requests = []

    def judge(request):
        requests.append(json.loads(request.body))
        text = requests[-1]["messages"][0]["content"][0]["text"]
        if request.headers["Authorization"] != f"Bearer {KEY}":
            return 401, {"error": {"message": f"bad key: {request.headers['Authorization']}"}}
        if len(requests) % 3 == 1:
            return 429, {"error": {"message": "slow down"}}
        first, second = (4 + 3 * (f"[{place} answer]\ngood" in text) for place in ("First", "Second"))
        return completion("Both deserve 7 or 8." if "baffling" in text else grades(first + 1, second))

    with serving(judge) as url:
        yield SimpleNamespace(url=f"{url}/v1", requests=requests)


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
        assert (edited.scores["judge_failures"], edited.verdict) == (1, None)  # three photos give no verdict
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
    "reply", ["", "7 8", grades(11, 5), grades("7", 5), grades(7, None), f"{grades(7, 5)} or {grades(5, 7)}"]
)
def test_malformed_verdicts_are_not_guessed_at(reply):
    assert parse_grades(reply) is None


@pytest.mark.parametrize(
    ("reply", "accuracy"),
    [
        (completion(f"```json\n{grades(7, 5)}\n```"), 7),
        (completion(f"Looking at {{both}}: {grades(7, 5)} That is all."), 7),
        (completion([{"type": "thinking"}, {"type": "text", "text": grades(7, 5)}]), 7),
        ((200, {"choices": [{"finish_reason": "length"}]}), None),
        ((400, {"error": {"code": "content_filter", "message": "The response was filtered."}}), None),
    ],
)
def test_replies_as_real_servers_give_them(samples, tmp_path, reply, accuracy):
    with serving(lambda request: reply) as url:
        found = Judge(url, "judge", tmp_path / "verdicts").grade(samples[0].image, "What?", "a", "b")
    assert (found and found.first.accuracy) == accuracy


@pytest.mark.parametrize(
    "reply", [(200, {"error": {"message": "no credit"}}), (400, {"error": {"message": "no credit"}})]
)
def test_an_error_is_never_kept_as_a_verdict(samples, tmp_path, reply):
    with serving(lambda request: reply) as url, pytest.raises(HimeError, match="no credit"):
        Judge(url, "judge", tmp_path / "verdicts").grade(samples[0].image, "What?", "a", "b")
    assert not (tmp_path / "verdicts").exists()


def test_the_temperature_is_zero_unless_the_judge_refuses_that(samples, tmp_path):
    asked = []

    def reasoner(request):
        asked.append(json.loads(request.body).get("temperature"))
        return completion(grades(7, 5)) if asked[-1] is None else (400, {"error": {"param": "temperature"}})

    with serving(reasoner) as url:
        judge = Judge(url, "judge", tmp_path / "verdicts")
        assert all(judge.grade(sample.image, "What?", "a", "b") for sample in samples[:2])
    assert asked == [0, None, None]
