"""Runs tensor graphs and language models on backend plugins.

>>> import numpy as np, opdock
>>> graph = opdock.Graph()
>>> x = graph.input("x", [3])
>>> session = opdock.Workspace().plan(graph, [graph.relu(x)]).compile()
>>> [y] = session.run({x: np.array([-1, 0, 2], np.float32)})
>>> y.numpy().tolist()
[0.0, 0.0, 2.0]
"""

from . import _native
from ._errors import (
    Cancelled,
    DeviceError,
    Error,
    FileError,
    InvalidError,
    NoRoomError,
    UnsupportedError,
)
from ._graph import Graph
from ._model import Model
from ._native import (
    DEFAULT_MODEL,
    Device,
    FineTune,
    Plan,
    Registry,
    Session,
    Tensor,
    Trainer,
    Training,
    Value,
    Workspace,
)
from ._records import (
    MemoryUse,
    Op,
    OpAttr,
    OpInput,
    PlannedCopy,
    PlannedNode,
    Plugin,
    Progress,
    Reply,
    Step,
    Support,
)

__version__: str = _native.VERSION

__all__ = [
    "DEFAULT_MODEL",
    "Cancelled",
    "Device",
    "DeviceError",
    "Error",
    "FileError",
    "FineTune",
    "Graph",
    "InvalidError",
    "MemoryUse",
    "Model",
    "NoRoomError",
    "Op",
    "OpAttr",
    "OpInput",
    "Plan",
    "PlannedCopy",
    "PlannedNode",
    "Plugin",
    "Progress",
    "Registry",
    "Reply",
    "Session",
    "Step",
    "Support",
    "Tensor",
    "Trainer",
    "Training",
    "UnsupportedError",
    "Value",
    "Workspace",
]
