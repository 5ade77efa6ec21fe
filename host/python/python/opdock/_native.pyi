from collections.abc import Mapping, Sequence
from typing import Any, Final, Literal, final

import numpy as np
from numpy.typing import DTypeLike, NDArray
from typing_extensions import Self, disjoint_base

from ._records import (
    MemoryUse,
    Op,
    PlannedCopy,
    PlannedNode,
    Plugin,
    Reply,
    Step,
    Support,
)
from ._types import Array, Attrs, Callback, Event, Path, Prompt

__all__ = [
    "DEFAULT_MODEL",
    "VERSION",
    "Device",
    "FineTune",
    "Graph",
    "Model",
    "Plan",
    "Registry",
    "Session",
    "Tensor",
    "Trainer",
    "Training",
    "Value",
    "Workspace",
]

DEFAULT_MODEL: Final[str]
VERSION: Final[str]

@final
class Tensor:
    def __new__(cls, array: Array, dtype: str | None = None) -> Self: ...
    @staticmethod
    def zeros(shape: Sequence[int], dtype: str = "f32") -> Tensor: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    def numpy(self) -> NDArray[Any]: ...
    def raw(self) -> NDArray[np.uint8]: ...
    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> NDArray[Any]: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

@final
class Registry:
    def __new__(
        cls,
        plugins: Sequence[Path] = ...,
        *,
        options: Mapping[str, object] | None = None,
        threads: int | None = None,
        search: bool = True,
        built_in: bool = True,
        isolate: Sequence[str] = ...,
        probe: bool = False,
        deadline: int = 120,
    ) -> Self: ...
    def plugins(self) -> list[Plugin]: ...
    def skipped(self) -> dict[str, str]: ...
    def devices(self) -> list[Device]: ...
    def device(self, id: str) -> Device: ...
    def ops(self) -> list[Op]: ...

@final
class Device:
    @property
    def id(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def driver(self) -> str: ...
    @property
    def features(self) -> list[str]: ...
    @property
    def memory(self) -> int: ...
    def supports(
        self,
        op: str,
        inputs: Sequence[Value | tuple[str, Sequence[int]] | None],
        attrs: Attrs | None = None,
    ) -> Support: ...

@final
class Value:
    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...

@disjoint_base
class Graph:
    def __new__(cls, registry: Registry | None = None) -> Self: ...
    def input(self, name: str, shape: Sequence[int], dtype: str = "f32") -> Value: ...
    def constant(self, name: str, values: Array | Value) -> Value: ...
    def state(self, name: str, initial: Array | Value) -> Value: ...
    def node(
        self,
        op: str,
        inputs: Sequence[Value | None],
        attrs: Attrs | None = None,
        *,
        name: str | None = None,
    ) -> Value: ...
    def result(self, value: Value, index: int) -> Value: ...
    def pin(self, value: Value, device: str) -> None: ...
    def gradients(self, loss: Value, of: Sequence[Value]) -> list[Value]: ...
    def load(self, path: Path, values: Mapping[str, Array] | None = None) -> list[Value]: ...
    def save(self, path: Path, outputs: Sequence[Value]) -> None: ...
    def __getitem__(self, name: str, /) -> Value: ...

@final
class Workspace:
    def __new__(
        cls,
        registry: Registry | None = None,
        *,
        devices: Sequence[str] = ...,
        prefer: str | None = None,
        memory_limits: Mapping[str, int] | None = None,
        explain: bool = False,
    ) -> Self: ...
    def devices(self) -> list[Device]: ...
    def plan(self, graph: Graph, outputs: Sequence[Value]) -> Plan: ...
    def read(self, state: Value) -> Tensor: ...
    def write(self, state: Value, values: Array) -> None: ...
    def reset(self, state: Value) -> None: ...

@final
class Plan:
    @property
    def nodes(self) -> list[PlannedNode]: ...
    @property
    def copies(self) -> list[PlannedCopy]: ...
    @property
    def memory(self) -> list[MemoryUse]: ...
    @property
    def seconds(self) -> float | None: ...
    def compile(
        self,
        bind: Mapping[Value, Array] | None = None,
        *,
        progress: Callback | None = None,
        cancel: Event | None = None,
    ) -> Session: ...

@final
class Session:
    def run(
        self, inputs: Mapping[Value, Array] | None = None, *, cancel: Event | None = None
    ) -> list[Tensor]: ...
    def in_place(self, value: Value) -> bool: ...

@disjoint_base
class Model:
    def __new__(
        cls,
        name: Path = ...,
        *,
        workspace: Workspace | None = None,
        lora: Path | None = None,
        context: int | None = None,
        kv_types: tuple[str, str] | None = None,
        batch: int = 512,
        progress: Callback | None = None,
        cancel: Event | None = None,
    ) -> Self: ...
    @property
    def architecture(self) -> str: ...
    @property
    def context(self) -> int: ...
    @property
    def vocabulary(self) -> int: ...
    def encode(self, prompt: Prompt) -> list[int]: ...
    def decode(self, tokens: Sequence[int]) -> str: ...
    def generate(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        max_tokens: int = 512,
        temperature: float = 0.0,
        top_k: int = 40,
        top_p: float = 0.95,
        seed: int | None = None,
        progress: Callback | None = None,
        cancel: Event | None = None,
    ) -> Reply: ...
    def logits(
        self,
        tokens: Sequence[int],
        *,
        progress: Callback | None = None,
        cancel: Event | None = None,
    ) -> Tensor: ...

@disjoint_base
class Training:
    def read_parameters(self) -> dict[str, Tensor]: ...
    def write_parameters(self, values: Mapping[str, Array]) -> None: ...
    def read_gradients(self) -> dict[str, Tensor]: ...
    def write_gradients(self, values: Mapping[str, Array]) -> None: ...

@final
class Trainer(Training):
    def __new__(
        cls,
        graph: Graph,
        loss: Value,
        parameters: Sequence[Value],
        *,
        workspace: Workspace | None = None,
        optimiser: Literal["adamw", "sgd"] = "adamw",
        betas: tuple[float, float] | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        clip: float | None = None,
        progress: Callback | None = None,
        cancel: Event | None = None,
    ) -> Self: ...
    def accumulate(
        self, inputs: Mapping[Value, Array] | None = None, *, cancel: Event | None = None
    ) -> float: ...
    def update(self, lr: float) -> None: ...
    def evaluate(
        self, inputs: Mapping[Value, Array] | None = None, *, cancel: Event | None = None
    ) -> float: ...

@final
class FineTune(Training):
    def __new__(
        cls,
        model: Path,
        data: Path,
        *,
        workspace: Workspace | None = None,
        lora: Path | None = None,
        steps: int | None = None,
        batch: int = 2,
        seq: int = 256,
        accumulate: int = 1,
        lr: float | None = None,
        warmup: int | None = None,
        decay: Literal["cosine", "linear", "none"] = "cosine",
        optimiser: Literal["adamw", "sgd"] = "adamw",
        weight_decay: float = 0.0,
        clip: float = 1.0,
        lora_rank: int = 8,
        lora_alpha: float | None = None,
        seed: int = 0,
        shuffle: bool = True,
        holdout: float = 0.0,
        holdout_data: Path | None = None,
        precision: Literal["auto", "f32", "bf16", "f16"] = "auto",
        shard: tuple[int, int] | None = None,
        progress: Callback | None = None,
        cancel: Event | None = None,
    ) -> Self: ...
    @property
    def steps(self) -> int: ...
    @property
    def history(self) -> list[Step]: ...
    @property
    def done(self) -> bool: ...
    def backward(self, *, cancel: Event | None = None) -> float: ...
    def update(self, loss: float) -> Step: ...
    def evaluate(self, *, cancel: Event | None = None) -> float | None: ...
    def save(self, folder: Path) -> None: ...
    def resume(self, folder: Path) -> None: ...
