"""Generation and logits, against transformers' results."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest

import opdock
from common import REFERENCE, TINY
from opdock import Model, Progress, Workspace

CASE = json.loads((REFERENCE / "smollm2-135m.json").read_text())["cases"][0]
QUESTION, ANSWER = CASE["prompt"], CASE["greedy_text"]


@pytest.fixture(scope="module")
def model(registry: opdock.Registry) -> Model:
    return Model(workspace=Workspace(registry, devices=["cpu"]), context=128)


@pytest.mark.parametrize("path", [TINY, TINY / "model.gguf", TINY.with_name("qwen35")])
def test_logits(path: Path) -> None:
    # The highest levels round a prompt's activations to meet bf16 weights.
    registry = opdock.Registry(search=False, options={"cpu.level": "portable"})
    cpu = Workspace(registry, devices=["cpu"])
    expected = json.loads(((path if path.is_dir() else TINY) / "logits.json").read_text())
    tiny = Model(path, workspace=cpu, batch=5, kv_types=("f32", "f32"))
    for _ in range(2):
        np.testing.assert_allclose(tiny.logits(expected["tokens"]), expected["logits"], atol=1e-3)


def test_logits_report_compiling_only_the_first_time(cpu: Workspace) -> None:
    tiny = Model(TINY, workspace=cpu)
    for expected in [{"compile", "prompt"}, {"prompt"}]:
        reports: list[Progress] = []
        tiny.logits([1, 2, 3], progress=reports.append)
        assert {report.stage for report in reports} - {"load"} == expected


def test_every_form_of_a_prompt_gives_the_reference_reply(model: Model) -> None:
    chat = [{"role": "user", "content": QUESTION}]
    assert model.encode(chat) == CASE["prompt_ids"]
    for prompt in [QUESTION, chat, CASE["prompt_ids"]]:
        reply = model.generate(prompt)
        assert (reply.text, reply.generated_ids, reply.stop) == (
            ANSWER,
            CASE["greedy_ids"],
            "end token",
        )
    assert model.decode(CASE["greedy_ids"]) == ANSWER


def test_raw_text_is_continued(model: Model) -> None:
    reply = model.generate("1, 2, 3, 4,", raw=True, max_tokens=3)
    assert (reply.text, reply.stop) == (" 5,", "length limit")


def test_a_seed_repeats_its_draws(model: Model) -> None:
    def draw(seed: int) -> list[int]:
        reply = model.generate("A", raw=True, max_tokens=5, temperature=2, top_k=0, seed=seed)
        return reply.generated_ids

    assert draw(1) == draw(1) != draw(2)


def test_a_stream_gives_the_reply_in_pieces(model: Model) -> None:
    pieces = list(model.stream(QUESTION))
    assert "".join(pieces) == ANSWER and len(pieces) == 7
    unfinished = model.stream("Tell a long story.")
    assert next(unfinished)
    unfinished.close()
    assert all(thread.name != "opdock.stream" for thread in threading.enumerate())
    with pytest.raises(opdock.InvalidError, match="top_p"):
        next(model.stream(QUESTION, top_p=2))


def test_a_cancelled_reply_is_kept_and_the_model_goes_on(model: Model) -> None:
    cancel, stages = threading.Event(), []

    def watch(progress: Progress) -> None:
        stages.append(progress.stage)
        if progress.stage == "reply" and progress.done == 3:
            cancel.set()

    reply = model.generate(QUESTION, progress=watch, cancel=cancel)
    assert (reply.generated_ids, reply.stop) == (CASE["greedy_ids"][:3], "interrupt")
    assert "prompt" in stages
    assert model.generate(QUESTION).text == ANSWER


def test_a_download_reports_and_stops(
    cpu: Workspace, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    cancel, reports = threading.Event(), []

    def watch(progress: Progress) -> None:
        reports.append(progress)
        cancel.set()

    with pytest.raises(opdock.Cancelled):
        Model(workspace=cpu, progress=watch, cancel=cancel)
    assert reports[0].stage == "download" and reports[0].text.endswith(".json")


def test_mistakes_name_their_cause(model: Model, cpu: Workspace, tmp_path: Path) -> None:
    with pytest.raises(opdock.FileError, match="absent.gguf"):
        Model(tmp_path / "absent.gguf", workspace=cpu)
    with pytest.raises(opdock.FileError, match="tokenizer"):
        Model(TINY, workspace=cpu).generate("Hello")
    with pytest.raises(opdock.InvalidError, match="200 tokens do not fit in a context of 128"):
        model.generate([5] * 200)
    with pytest.raises(opdock.InvalidError, match="outside the vocabulary"):
        model.logits([model.vocabulary])
    with pytest.raises(opdock.InvalidError, match='text under "content"'):
        model.generate([{"role": "user"}])
    with pytest.raises(opdock.InvalidError, match="no tokens"):
        model.generate([])
    with pytest.raises(opdock.InvalidError, match="temperature"):
        model.generate(QUESTION, temperature=float("nan"))
