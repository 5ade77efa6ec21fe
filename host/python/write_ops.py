"""Writes python/opdock/_graph.py, the Graph with a method for each op of the installed package.

After a change to the ops, install the package and run this. A test fails until then.
"""

import textwrap
from pathlib import Path

import numpy as np

import opdock

HEADER = '''\
"""Graphs, with a method for each op. host/python/write_ops.py writes this file."""

from collections.abc import Sequence
from typing import Literal

from . import _native
from ._native import Value
from ._types import Attrs


# fmt: off
class Graph(_native.Graph):
    """What to compute. Each node is checked as it is added.

    An op's method gives the node's first result, and `name` names the node. With a `registry`,
    `node` takes its plugins' own ops too.
    """
'''

TYPES = {"ints": "Sequence[int]", "pair": "Sequence[int]", "text": "str", "dtype": "str"}


def literal(value: object) -> str:
    if isinstance(value, float) and float(np.float32(value)) == value:
        return str(np.float32(value))  # the shortest digits that give this f32
    return repr(value).replace("'", '"')


def parameter(attr: opdock.OpAttr) -> str:
    kind = f"Literal{literal(attr.choices)}" if attr.choices else TYPES.get(attr.kind, attr.kind)
    if attr.required:
        return f"{attr.name}: {kind}"
    if attr.default is None:
        return f"{attr.name}: {kind} | None = None"
    return f"{attr.name}: {kind} = {literal(attr.default)}"


def listing(start: str, items: list[str], end: str) -> str:
    """One line if it fits, and else the items on lines between `start` and `end`."""
    line = f"{start}{', '.join(items)}{end}"
    if len(line) <= 100:
        return line
    indent = start[: len(start) - len(start.lstrip())]
    glued = " ".join(item.replace(" ", "\0") + "," for item in items)
    body = textwrap.indent(textwrap.fill(glued, 96 - len(indent)), f"{indent}    ")
    return "\n".join([start, body.replace("\0", " "), indent + end])


def method(op: opdock.Op) -> str:
    """Required attributes may be given by position, unless an optional input comes before them."""
    inputs = [f"{x.name}: Value" + (" | None = None" if x.optional else "") for x in op.inputs]
    by_position = [a for a in op.attrs if a.required and not any(x.optional for x in op.inputs)]
    by_keyword = [attr for attr in op.attrs if attr not in by_position]
    parameters = ["self", *inputs, *map(parameter, by_position), "*", *map(parameter, by_keyword)]
    lines = textwrap.wrap(f'"""{op.meaning}', 89)
    arguments = [literal(op.name), f"[{', '.join(x.name for x in op.inputs)}]"]
    end = '\n"""' if len(lines) > 1 else '"""'
    body = [textwrap.indent("\n".join(lines) + end, " " * 8)]
    if op.attrs:
        pairs = [f'"{attr.name}": {attr.name}' for attr in op.attrs]
        body.append(listing("        attrs: Attrs = {", pairs, "}"))
        arguments.append("attrs")
    return "\n".join(
        [
            listing(f"    def {op.name}(", [*parameters, "name: str | None = None"], ") -> Value:"),
            *body,
            listing("        return self.node(", [*arguments, "name=name"], ")"),
        ]
    )


def source() -> str:
    methods = map(method, opdock.Registry(search=False, built_in=False).ops())
    return HEADER + "".join(f"\n{text}\n" for text in methods)


if __name__ == "__main__":
    (Path(__file__).parent / "python/opdock/_graph.py").write_text(source(), encoding="utf-8")
