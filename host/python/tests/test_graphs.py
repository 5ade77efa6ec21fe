"""Building, planning and running graphs."""

import doctest
import runpy
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import opdock
from common import ROOT, random
from opdock import Graph, Tensor, Workspace


def test_the_packages_own_example() -> None:
    failed, tried = doctest.testmod(opdock)
    assert not failed and tried


def test_there_is_a_current_method_for_each_op() -> None:
    source = runpy.run_path(str(ROOT / "host/python/write_ops.py"))["source"]()
    installed = Path(opdock.__file__).with_name("_graph.py").read_text(encoding="utf-8")
    assert source == installed, "run host/python/write_ops.py"


def test_methods_pass_inputs_and_attributes(cpu: Workspace) -> None:
    graph, values, mask = Graph(), random(3, 8), random(1, 8)
    x = graph.input("x", [3, 8])
    outputs = [
        graph.rms_norm(x, 1e-5),
        graph.soft_max(x, graph.constant("mask", mask), scale=0.5),
        graph.reshape(graph.permute(x, (1, 0)), [-1]),
        graph.argsort(x, descending=True),
        graph.node("scale", [x], {"scale": 2, "bias": 0.5}),
        graph.cast(x, "f16"),
    ]
    weights = np.exp(values * 0.5 + mask)
    expected = [
        values / np.sqrt((values**2).mean(1, keepdims=True) + 1e-5),
        weights / weights.sum(1, keepdims=True),
        values.T.ravel(),
        np.argsort(-values),
        values * 2 + 0.5,
        values.astype(np.float16),
    ]
    results = cpu.plan(graph, outputs).compile().run({x: values})
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result.numpy(), wanted, rtol=1e-5, atol=1e-6)
    assert [result.dtype for result in results[3:]] == ["i32", "f32", "f16"]


def test_a_second_result(cpu: Workspace) -> None:
    graph, q, k = Graph(), random(1, 2, 16), random(1, 3, 16)
    keys = graph.constant("k", k)
    y = graph.flash_attn(graph.constant("q", q), keys, keys, scale=1, lse=True, precise=True)
    [lse] = cpu.plan(graph, [graph.result(y, 1)]).compile().run()
    np.testing.assert_allclose(lse.numpy()[:, 0], np.log(np.exp(q[0] @ k[0].T).sum(1)), atol=1e-4)


def test_quantised_blocks_go_out_and_come_back(cpu: Workspace) -> None:
    graph, values = Graph(), random(4, 64)
    [blocks] = cpu.plan(graph, [graph.cast(graph.constant("w", values), "q8_0")]).compile().run()
    decoded = graph.cast(graph.constant("q", Tensor(blocks.raw().copy(), "q8_0")), "f32")
    np.testing.assert_allclose(cpu.plan(graph, [decoded]).compile().run()[0], values, atol=0.02)


def test_gradients(cpu: Workspace) -> None:
    graph = Graph()
    x = graph.input("x", [2, 3])
    gradients = graph.gradients(graph.sum(graph.sin(x)), [x])
    [result] = cpu.plan(graph, gradients).compile().run({x: random(2, 3)})
    np.testing.assert_allclose(result, np.cos(random(2, 3)), atol=1e-6)


def test_graphs_share_state_and_weights(cpu: Workspace) -> None:
    writer, reader, initial = Graph(), Graph(), np.ones((3, 2), np.float32)
    cache, row = writer.state("cache", initial), writer.constant("row", random(1, 2))
    ids = writer.input("ids", [1], "i32")
    writer.set_rows(cache, row, ids)
    total = reader.sub(reader.state("cache", cache), reader.constant("row", row))
    write, read = cpu.plan(writer, []).compile(), cpu.plan(reader, [total]).compile()
    write.run({ids: np.array([1], np.int32)})
    assert read.run()[0].numpy()[1].tolist() == [0, 0]
    assert (initial == 1).all()
    cpu.write(cache, random(3, 2))
    np.testing.assert_array_equal(cpu.read(cache), random(3, 2))
    with pytest.raises(opdock.InvalidError, match="set_rows"):
        write.run({ids: np.array([3], np.int32)})
    with pytest.raises(opdock.Error, match="reset it first"):
        read.run()
    cpu.reset(cache)
    np.testing.assert_array_equal(cpu.read(cache), initial)


def test_a_graph_file_makes_the_same_graph(cpu: Workspace, tmp_path: Path) -> None:
    graph, path, w = Graph(), tmp_path / "graph.json", random(5, 8)
    y = graph.leaky_relu(graph.mul_mat(graph.constant("w", w), graph.input("x", [2, 8])), 0.25)
    graph.save(path, [y])
    again = Graph()
    with pytest.raises(opdock.InvalidError, match='lacks the constant "w"'):
        again.load(path)
    with pytest.raises(opdock.InvalidError, match='no constant or state "x"'):
        again.load(path, {"x": w})
    with pytest.raises(opdock.FileError, match="absent.json"):
        again.load(tmp_path / "absent.json")
    outputs = again.load(path, {"w": w})
    [result] = cpu.plan(again, outputs).compile().run({again["x"]: random(2, 8)})
    product = random(2, 8) @ w.T
    np.testing.assert_allclose(result, np.maximum(product, product / 4), atol=1e-5)


def test_a_plan_explains_itself(registry: opdock.Registry) -> None:
    graph = Graph()
    y = graph.relu(graph.input("x", [1024]), name="y")
    plan = Workspace(registry, devices=["cpu"], explain=True).plan(graph, [y])
    [node], [memory] = plan.nodes, plan.memory
    assert (node.name, node.op, node.device, plan.copies) == ("y", "relu", "cpu:0", [])
    assert node.reason in str(plan)
    assert plan.seconds and plan.seconds > 0
    assert memory.working >= 2 * 4096
    with pytest.raises(opdock.NoRoomError):
        Workspace(registry, devices=["cpu"], memory_limits={"cpu": 100}).plan(graph, [y])


def test_mistakes_name_their_cause(cpu: Workspace) -> None:
    graph = Graph()
    x, foreign = graph.input("x", [2, 3]), Graph().input("other", [2, 3])
    session = cpu.plan(graph, [graph.neg(x)]).compile()
    odd: Any = object()
    cases: list[tuple[Any, str]] = [
        (lambda: graph.node("rellu", [x]), "did you mean `relu`"),
        (lambda: graph.mul_mat(x, graph.input("z", [4]), name="h"), 'mul_mat "h"'),
        (lambda: graph.add(x, foreign), "another graph"),
        (lambda: graph.node("relu", [x], {"slope": 1}), "unknown attribute"),
        (lambda: graph.leaky_relu(x, odd), "`slope` is <object"),
        (lambda: graph.input("z", [2], "float128"), "float128"),
        (lambda: graph.input("z", [33], "q8_0"), "not whole blocks"),
        (lambda: graph.constant("z", x), "not a constant"),
        (lambda: cpu.read(x), "not state"),
        (lambda: session.run(), '"x" has not been given'),
        (lambda: session.run({x: random(3, 2)}), '"x" is .* but the array is'),
        (lambda: session.run({x: np.ones((2, 3))}), "float64"),
        (lambda: session.run({x: np.broadcast_to(random(1), [2**40])}), "but the array is"),
        (lambda: session.run({foreign: random(2, 3)}), "not an input"),
    ]
    for mistake, cause in cases:
        with pytest.raises(opdock.InvalidError, match=cause):
            mistake()
    with pytest.raises(KeyError):
        graph["absent"]
    np.testing.assert_array_equal(session.run({x: random(2, 3)})[0], -random(2, 3))
