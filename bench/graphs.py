"""Runs small graphs and benchmarks through the opdock command, for the scripts beside this one."""

import argparse
import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

Graph = dict[str, Any]


def one_op(op: str, *inputs: tuple[str, list[int]], **attrs: object) -> Graph:
    """A graph that applies `op` to the inputs x0, x1, ..., of these dtypes and shapes, giving y."""
    typed = {f"x{i}": {"dtype": dtype, "shape": shape} for i, (dtype, shape) in enumerate(inputs)}
    node = {"name": "y", "op": op, "inputs": list(typed), "attrs": attrs}
    return {"version": 1, "inputs": typed, "nodes": [node], "outputs": ["y"]}


@dataclass
class Opdock:
    """The command, and the flags that every call gets."""

    program: Path
    flags: list[str]

    @staticmethod
    def add_argument(parser: argparse.ArgumentParser) -> None:
        """Adds --opdock."""
        built = Path(__file__).parent.parent / "target/release/opdock"
        parser.add_argument("--opdock", type=Path, default=built, help="the command to run")

    def _call(self, *words: str | Path) -> str:
        command = [self.program, *words, *self.flags]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def run(self, graph: Graph, *inputs: NDArray[Any]) -> NDArray[Any]:
        """The graph's y, for these x0, x1, ..."""
        with tempfile.TemporaryDirectory() as folder:
            file, given, results = (Path(folder, name) for name in ("graph.json", "in", "out"))
            file.write_text(json.dumps(graph))
            save_file({f"x{i}": values for i, values in enumerate(inputs)}, given)
            self._call("exec", file, "--inputs", given, "-o", results)
            return load_file(results)["y"]

    def seconds(self, graph: Graph) -> float:
        """The median time of one replay."""
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "graph.json")
            file.write_text(json.dumps(graph))
            return float(json.loads(self._call("bench", "--graph", file, "--json"))["seconds"])

    def rates(self, model: Path, *words: str) -> dict[str, float]:
        """A model's prefill_tps and decode_tps."""
        return dict(json.loads(self._call("bench", "-m", model, *words, "--json")))
