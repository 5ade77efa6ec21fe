"""The types of arguments."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from ._records import Progress


class Array(Protocol):
    """A NumPy array, a Tensor, or any other array in the host's memory that has DLPack."""

    def __dlpack__(self) -> Any: ...


class Event(Protocol):
    """Such as a `threading.Event` or a `multiprocessing.Event`."""

    def is_set(self) -> bool: ...


Path: TypeAlias = str | os.PathLike[str]
Attrs: TypeAlias = Mapping[str, bool | int | float | str | Sequence[int] | None]
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int]
Callback: TypeAlias = Callable[[Progress], object]
