"""Training, with the gradient step and the optimiser step apart."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import opdock
from common import TINY, random, write_records
from opdock import FineTune, Graph, Model, Trainer, Workspace


def squares(cpu: Workspace, **options: Any) -> tuple[Trainer, opdock.Value]:
    """Lowers the sum of (w - x)², from w = 0."""
    graph = Graph()
    w, x = graph.state("w", np.zeros(4, np.float32)), graph.input("x", [4])
    return Trainer(graph, graph.sum(graph.sqr(graph.sub(w, x))), [w], workspace=cpu, **options), x


def fine_tune(cpu: Workspace, folder: Path, **settings: Any) -> FineTune:
    data = write_records(folder / "data.jsonl", 8)
    return FineTune(TINY, data, workspace=cpu, **{"seq": 16, "lr": 0.01, "steps": 4} | settings)


def finish(tune: FineTune) -> list[float]:
    while not tune.done:
        tune.update(tune.backward())
    return [step.loss for step in tune.history]


def test_gradients_are_summed_and_can_be_replaced(cpu: Workspace) -> None:
    (trainer, x), a, b = squares(cpu, optimiser="sgd"), random(4), random(4, seed=1)
    assert trainer.accumulate({x: a}) == pytest.approx((a**2).sum())
    with pytest.raises(opdock.InvalidError, match="has not been given"):
        trainer.accumulate()
    trainer.accumulate({x: b})
    np.testing.assert_allclose(trainer.read_gradients()["w"], -2 * (a + b), rtol=1e-6)
    trainer.write_gradients({"w": a})
    trainer.update(0.5)
    np.testing.assert_allclose(trainer.read_parameters()["w"], -a / 2)
    assert not trainer.read_gradients()["w"].numpy().any()
    trainer.write_parameters({"w": b})
    assert trainer.evaluate({x: b}) == 0


def test_adamw_first_moves_by_the_rate(cpu: Workspace) -> None:
    trainer, x = squares(cpu)
    trainer.accumulate({x: random(4)})
    trainer.update(0.1)
    np.testing.assert_allclose(trainer.read_parameters()["w"], 0.1 * np.sign(random(4)), rtol=1e-4)


def test_a_bad_write_changes_nothing(cpu: Workspace) -> None:
    trainer, _ = squares(cpu)
    with pytest.raises(opdock.InvalidError, match='no parameter is named "v"'):
        trainer.write_gradients({"w": random(4), "v": random(4)})
    with pytest.raises(opdock.InvalidError, match="but the array is"):
        trainer.write_gradients({"w": random(5)})
    assert not trainer.read_gradients()["w"].numpy().any()
    with pytest.raises(opdock.InvalidError, match='"adamw" or "sgd", not "lion"'):
        squares(cpu, optimiser="lion")


def test_a_saved_adapter_gives_the_trained_loss(cpu: Workspace, tmp_path: Path) -> None:
    tune = fine_tune(cpu, tmp_path, batch=8, holdout_data=tmp_path / "data.jsonl")
    losses = finish(tune)
    tune.save(tmp_path / "tuned")
    model, scores = Model(TINY, workspace=cpu, lora=tmp_path / "tuned"), []
    for record in map(json.loads, (tmp_path / "data.jsonl").read_text().splitlines()):
        rows = zip(model.logits(record["tokens"]).numpy(), record["labels"][1:], strict=False)
        scores += [np.log(np.exp(row).sum()) - row[label] for row, label in rows if label >= 0]
    assert tune.evaluate() == pytest.approx(np.mean(scores), abs=0.02)
    assert np.mean(scores) < losses[0] - 0.3


def test_the_update_uses_the_gradients_that_were_written(cpu: Workspace, tmp_path: Path) -> None:
    tune = fine_tune(cpu, tmp_path, optimiser="sgd", clip=0, decay="none")
    before = tune.read_parameters()
    with pytest.raises(opdock.InvalidError, match="call `backward` first"):
        tune.update(1.0)
    loss = tune.backward()
    gradients = tune.read_gradients()
    assert tune.backward() == loss
    for name, again in tune.read_gradients().items():
        np.testing.assert_array_equal(again, gradients[name])
    tune.write_gradients({name: np.ones(x.shape, np.float32) for name, x in before.items()})
    with pytest.raises(opdock.Error, match="not finite"):
        tune.update(math.nan)
    assert tune.update(loss).loss == loss
    for name, after in tune.read_parameters().items():
        np.testing.assert_allclose(after, before[name].numpy() - 0.01, atol=1e-6)


def test_resuming_gives_the_same_losses(cpu: Workspace, tmp_path: Path) -> None:
    first, second = fine_tune(cpu, tmp_path), fine_tune(cpu, tmp_path)
    with pytest.raises(opdock.FileError, match="no checkpoint"):
        second.resume(tmp_path)
    first.update(first.backward())
    first.save(tmp_path / "tuned")
    second.backward()
    second.resume(tmp_path / "tuned")
    assert finish(second) == finish(first)


def test_shards_sum_to_the_whole(cpu: Workspace, tmp_path: Path) -> None:
    whole = fine_tune(cpu, tmp_path, batch=6, steps=None)
    shards = [fine_tune(cpu, tmp_path, shard=(index, 3), steps=None) for index in range(3)]
    assert whole.steps == shards[0].steps == 2
    assert sum(shard.backward() for shard in shards) == pytest.approx(whole.backward(), rel=1e-5)
    parts = [shard.read_gradients() for shard in shards]
    for name, gradient in whole.read_gradients().items():
        np.testing.assert_allclose(sum(part[name].numpy() for part in parts), gradient, atol=1e-5)
    with pytest.raises(opdock.InvalidError, match="no shard 2 among 2"):
        fine_tune(cpu, tmp_path, shard=(2, 2))
