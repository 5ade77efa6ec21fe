"""What the tests share: the repository's files, and arrays at chosen addresses."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import opdock

ROOT = Path(__file__).resolve().parents[3]
REFERENCE = ROOT / "tests/reference"
TINY = REFERENCE / "architectures/llama3"


def random(*shape: int, seed: int = 0) -> NDArray[np.float32]:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def address(array: NDArray[Any] | opdock.Tensor) -> int:
    return (array.raw() if isinstance(array, opdock.Tensor) else array).ctypes.data


def placed(values: NDArray[np.float32], lead: int) -> NDArray[np.float32]:
    """A copy that starts `lead` bytes into a page, with 0xFF bytes, which are NaN, around it."""
    block = np.full(values.nbytes + 3 * 4096, 0xFF, np.uint8)
    start = -address(block) % 4096 + 4096 + lead
    array = block[start : start + values.nbytes].view(np.float32).reshape(values.shape)
    array[...] = values
    return array


def write_records(path: Path, count: int) -> Path:
    """Records for the tiny model, of uneven lengths and with uneven numbers of masked tokens."""
    generator, lines = np.random.default_rng(1), []
    for _ in range(count):
        tokens = generator.integers(3, 32, generator.integers(4, 17)).tolist()
        masked = int(generator.integers(1, len(tokens) - 1))
        lines.append(json.dumps({"tokens": tokens, "labels": [-100] * masked + tokens[masked:]}))
    path.write_text("\n".join(lines))
    return path
