"""Sizes that no machine has are exceptions, and never end the interpreter."""

from typing import Any

import numpy as np
import pytest

import opdock
from common import TINY
from opdock import Graph, Model, Tensor, Workspace

ENDLESS: list[Any] = [range(10**13), np.broadcast_to(np.int64(1), 10**13)]


@pytest.mark.parametrize("items", ENDLESS, ids=["range", "broadcast"])
def test_a_list_of_any_length_is_refused(items: Any, cpu: Workspace) -> None:
    graph, model = Graph(), Model(TINY, workspace=cpu)
    calls: list[Any] = [Tensor.zeros, lambda x: graph.input("x", x), model.logits, model.generate]
    for call in calls:
        with pytest.raises(opdock.InvalidError, match="a list has 10000000000000 items"):
            call(items)
    with pytest.raises(opdock.InvalidError, match="the attribute `shape`"):
        graph.node("reshape", [graph.input("y", [4])], {"shape": items})


def test_a_tensor_of_any_size_is_refused() -> None:
    with pytest.raises(opdock.InvalidError, match="too large"):
        Tensor.zeros([2**32, 2**32])
    with pytest.raises(opdock.NoRoomError):
        Tensor.zeros([2**46])
    with pytest.raises(opdock.NoRoomError):
        Graph().constant("w", np.broadcast_to(np.float32(1), 2**46))


def test_a_text_past_the_models_own_limit_is_told_that_limit(cpu: Workspace) -> None:
    with pytest.raises(opdock.InvalidError, match="the model's own limit is"):
        Model(TINY, workspace=cpu).logits([1] * 10**6)
