"""When a session uses an array's own memory, and when it copies."""

import gc
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

import opdock
from common import address, placed, random
from opdock import Graph, Tensor, Workspace


def negation(cpu: Workspace, *shape: int) -> tuple[opdock.Plan, opdock.Value, opdock.Value]:
    graph = Graph()
    x = graph.input("x", shape)
    y = graph.neg(x, name="y")
    return cpu.plan(graph, [y]), x, y


@pytest.mark.parametrize("lead", [0, 4, 16, 60, 4092])
def test_a_bound_input_is_used_in_place_wherever_it_starts(cpu: Workspace, lead: int) -> None:
    graph, weights = Graph(), random(19, 37)
    x = graph.input("x", [5, 37])
    outputs = [graph.mul_mat(graph.constant("w", weights), x), graph.sum_rows(x)]
    array, results = placed(random(5, 37), lead), [Tensor.zeros(y.shape) for y in outputs]
    bind: dict[opdock.Value, Any] = {x: array, **dict(zip(outputs, results, strict=True))}
    session = cpu.plan(graph, outputs).compile(bind)
    assert all(session.in_place(value) for value in bind)
    for _ in range(2):
        array *= 2
        assert [address(y) for y in session.run()] == [address(y) for y in results]
        np.testing.assert_allclose(results[0], array @ weights.T, atol=1e-4)
        np.testing.assert_allclose(results[1], array.sum(1, keepdims=True), atol=1e-4)


def test_a_bound_output_is_written_at_its_own_address(cpu: Workspace) -> None:
    """A copy would be made only once the run had succeeded."""
    graph = Graph()
    x, ids = graph.input("x", [1, 16]), graph.input("ids", [1], "i32")
    y = graph.neg(x)
    array, result = random(1, 16), placed(np.zeros((1, 16), np.float32), 0)
    session = cpu.plan(graph, [y, graph.get_rows(y, ids)]).compile({x: array, y: result})
    array += 1
    with pytest.raises(opdock.InvalidError):
        session.run({ids: np.array([5], np.int32)})
    np.testing.assert_array_equal(result, -array)


@pytest.mark.parametrize(
    ("lead", "length", "in_place"), [(0, 32, True), (16, 32, False), (0, 33, False), (2, 32, False)]
)
def test_an_output_must_be_aligned_at_both_ends(
    cpu: Workspace, lead: int, length: int, in_place: bool
) -> None:
    plan, x, y = negation(cpu, length)
    result = placed(np.zeros(length, np.float32), lead)
    session = plan.compile({y: result})
    session.run({x: random(length)})
    assert session.in_place(y) == in_place
    np.testing.assert_array_equal(result, -random(length))
    assert result.base is not None
    assert np.count_nonzero(result.base != 0xFF) <= result.nbytes


def test_an_input_of_split_values_is_copied(cpu: Workspace) -> None:
    plan, x, _ = negation(cpu, 8)
    session = plan.compile({x: placed(random(8), 1)})
    assert not session.in_place(x)
    np.testing.assert_array_equal(session.run()[0], -random(8))


def test_a_session_keeps_its_arrays_alive(cpu: Workspace) -> None:
    plan, x, y = negation(cpu, 1 << 18)
    frozen = np.frombuffer(random(1 << 18).tobytes(), np.float32)
    session = plan.compile({x: frozen, y: Tensor.zeros([1 << 18])})
    del plan, frozen
    gc.collect()
    assert session.in_place(x)
    np.testing.assert_array_equal(session.run()[0], -random(1 << 18))


def test_a_constant_is_its_array(cpu: Workspace) -> None:
    graph, bias = Graph(), placed(random(100), 16)
    plan = cpu.plan(graph, [graph.neg(graph.constant("bias", bias))])
    assert plan.memory[0].imported >= bias.nbytes
    session = plan.compile()
    bias[:] = 3  # Programs must not do this, since another device may hold a copy.
    assert session.run()[0].numpy().tolist() == [-3] * 100


def test_each_unbound_result_has_memory_of_its_own(cpu: Workspace) -> None:
    plan, x, _ = negation(cpu, 4)
    session = plan.compile()
    [first] = session.run({x: random(4)})
    [second] = session.run({x: first})
    assert address(np.asarray(first)) == address(first) != address(second)
    np.testing.assert_array_equal(first, -random(4))
    np.testing.assert_array_equal(second, random(4))


def test_a_bound_result_can_be_fed_back(cpu: Workspace) -> None:
    plan, x, y = negation(cpu, 16)
    session = plan.compile({y: Tensor.zeros([16])})
    [result] = session.run({x: session.run({x: random(16)})[0]})
    np.testing.assert_array_equal(result, random(16))


@pytest.mark.parametrize(
    "array",
    [
        random(4, 3, 2).T,
        random(2, 3, 4)[::-1, :, ::-1],
        random(4, 7, 4)[1::2, ::3],
        random(2, 3, 9)[..., 2:6],
        np.broadcast_to(random(3, 1), (2, 3, 4)),
        random(2, 0, 4),
    ],
)
def test_any_strides_are_read_rightly(cpu: Workspace, array: NDArray[np.float32]) -> None:
    graph = Graph()
    x = graph.input("x", array.shape)
    session = cpu.plan(graph, [graph.add(x, graph.constant("c", array))]).compile()
    np.testing.assert_array_equal(session.run({x: array})[0].numpy(), 2 * array, strict=True)


def test_arrays_that_cannot_be_bound_are_refused(cpu: Workspace) -> None:
    graph, block = Graph(), random(64)
    x = graph.input("x", [16])
    y = graph.add(x, graph.constant("c", block[48:]), name="y")
    unplanned = graph.neg(y)
    plan = cpu.plan(graph, [y])
    cases: list[tuple[dict[opdock.Value, Any], str]] = [
        ({x: block[:16], y: block[15:31]}, '"y" and "x" overlap'),
        ({y: block[40:56]}, '"y" and "c" overlap'),
        ({y: np.frombuffer(bytes(64), np.float32)}, "read-only"),
        ({x: block[:32:2]}, "not C-contiguous"),
        ({x: block[:15]}, "but the array is"),
        ({x: block[:16].view(np.int32)}, "but the array is"),
        ({unplanned: block[:16]}, "neither an input nor an output"),
    ]
    for bind, cause in cases:
        with pytest.raises(opdock.InvalidError, match=cause):
            plan.compile(bind)
    with pytest.raises(opdock.InvalidError, match='"x" is bound'):
        plan.compile({x: block[:16]}).run({x: block[:16]})
