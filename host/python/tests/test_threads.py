"""Long calls release the GIL, report progress, and stop for `cancel` and for Ctrl-C."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opdock
from common import random
from opdock import Graph, Progress, Value, Workspace

ROWS = random(512, 1024)
SOON = 0.05


def slow(graph: Graph, x: Value) -> Value:
    """x again, after 64 GFLOP."""
    identity = graph.constant("identity", np.eye(1024, dtype=np.float32))
    for _ in range(64):
        x = graph.mul_mat(identity, x)
    return x


def soon_set() -> threading.Event:
    """Another thread sets it, which it can do during a call only if that has released the GIL."""
    event = threading.Event()
    threading.Timer(SOON, event.set).start()
    return event


def test_another_thread_cancels_a_run(cpu: Workspace) -> None:
    graph = Graph()
    x = graph.input("x", ROWS.shape)
    session = cpu.plan(graph, [slow(graph, x)]).compile({x: ROWS})
    with pytest.raises(opdock.Cancelled):
        session.run(cancel=soon_set())
    np.testing.assert_array_equal(session.run()[0], ROWS)


def test_a_bound_input_is_read_from_its_own_address(cpu: Workspace) -> None:
    """The last node sees a change that is made in mid-run, after any copy would have been."""
    graph, array = Graph(), np.zeros(1024, np.float32)
    x = graph.input("x", array.shape)
    y = graph.add(slow(graph, graph.constant("rows", ROWS)), x)
    session = cpu.plan(graph, [y]).compile({x: array})
    threading.Timer(SOON, array.fill, [1]).start()
    np.testing.assert_array_equal(session.run()[0], ROWS + 1)


def test_ctrl_c_stops_a_run_halfway(cpu: Workspace) -> None:
    graph = Graph()
    kept, ids = graph.state("kept", np.zeros_like(ROWS)), np.arange(512, dtype=np.int32)
    graph.set_rows(kept, slow(graph, graph.constant("x", ROWS)), graph.constant("ids", ids))
    session = cpu.plan(graph, []).compile()
    # A process that a shell starts in the background ignores the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(SOON, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        session.run()
    with pytest.raises(opdock.Error, match="reset it first"):
        cpu.read(kept)
    cpu.reset(kept)
    session.run()
    np.testing.assert_array_equal(cpu.read(kept), ROWS)


def test_a_cancelled_batch_leaves_no_gradient(cpu: Workspace) -> None:
    graph = Graph()
    w = graph.state("w", np.ones(1024, np.float32))
    loss = graph.sum(graph.mul(slow(graph, graph.constant("x", ROWS)), w))
    trainer = opdock.Trainer(graph, loss, [w], workspace=cpu)
    with pytest.raises(opdock.Cancelled):
        trainer.accumulate(cancel=soon_set())
    trainer.accumulate()
    np.testing.assert_allclose(trainer.read_gradients()["w"], ROWS.sum(0), atol=1e-3)


def test_compiling_reports_and_stops_and_starts_again(cpu: Workspace) -> None:
    graph, weights = Graph(), np.ones((6144, 1024), np.float32)
    y = graph.mul_mat(graph.constant("w", weights), graph.fill([1, 1024], 1, "f32"))
    plan, cancel = cpu.plan(graph, [y]), threading.Event()
    with pytest.raises(opdock.Cancelled):
        plan.compile(progress=lambda _: cancel.set(), cancel=cancel)
    with pytest.raises(ZeroDivisionError):
        plan.compile(progress=lambda _: 1 / 0)
    with pytest.raises(opdock.InvalidError, match="a callback"):
        plan.compile(progress=lambda _: plan.compile())
    reports: list[tuple[Progress, int]] = []
    session = plan.compile(progress=lambda report: reports.append((report, threading.get_ident())))
    assert {thread for _, thread in reports} == {threading.get_ident()}
    last = {report.stage: report for report, _ in reports}
    assert list(last) == ["load", "compile"]
    assert last["load"].done == last["load"].total == weights.nbytes
    assert last["compile"].done == last["compile"].total
    assert (session.run()[0].numpy() == 1024).all()


def test_cancelling_a_call_that_waits_leaves_the_running_one_alone(cpu: Workspace) -> None:
    graph = Graph()
    plan = cpu.plan(graph, [graph.neg(graph.constant("x", random(4)))])
    inside, may_go_on = threading.Event(), threading.Event()

    def hold(_: Progress) -> None:
        inside.set()
        may_go_on.wait(60)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(plan.compile, progress=hold)
        assert inside.wait(60)
        with pytest.raises(opdock.Cancelled):
            plan.compile(cancel=soon_set())
        may_go_on.set()
        np.testing.assert_array_equal(running.result().run()[0], -random(4))


def test_threads_share_a_session(cpu: Workspace) -> None:
    graph = Graph()
    x = graph.input("x", [256])
    session = cpu.plan(graph, [graph.neg(x)]).compile()

    def negate(number: int) -> set[float]:
        return set(session.run({x: np.full(256, number, np.float32)})[0].numpy().tolist())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(negate, range(200))) == [{-number} for number in range(200)]
