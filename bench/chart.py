#!/usr/bin/env python3
"""Draw the README's chart, docs/ratios.svg, from the tables of docs/benchmarks.md.

Each bar is opdock's speed over its peer's. Needs matplotlib.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
COLOURS = {
    "prefill": "#1f5fa8",
    "decode": "#7fb2e5",
    "start to first token": "#c9822b",
    "training": "#4d9a62",
}

Row = dict[str, str]
Bars = tuple[str, dict[str, float]]


def table(page: str, *headings: str) -> list[Row]:
    """The rows of the one table that has these columns, with the first column under "name" too."""
    found = []
    for text in re.findall(r"(?:^\|.*\n)+", page, flags=re.MULTILINE):
        head, _, *rows = ([x.strip() for x in line.split("|")[1:-1]] for line in text.splitlines())
        if set(headings) <= set(head):
            found.append([dict(zip(head, row, strict=True), name=row[0]) for row in rows])
    (only,) = found
    return only


def numbers(cell: str) -> list[float]:
    return [float(x.replace(",", "")) for x in re.findall(r"\d[\d,.]*", cell)]


def over(ours: str, theirs: str, *kinds: str) -> dict[str, float]:
    return {kind: a / b for kind, a, b in zip(kinds, numbers(ours), numbers(theirs), strict=True)}


def bars(page: str) -> Iterator[Bars]:
    starts = {row["name"]: row for row in table(page, "opdock's first token")}
    for row in table(page, "ratio", "peak MB"):
        ratios = dict(zip(("prefill", "decode"), numbers(row["ratio"]), strict=True))
        start = starts[row["name"]]
        ratios |= over(start["llama.cpp's"], start["opdock's first token"], "start to first token")
        yield f"CPU, {row['name']}", ratios
    for plugin in ("Vulkan", "CUDA"):
        for row in table(page, f"opdock, {plugin}"):
            speeds = row[f"opdock, {plugin}"], row[f"llama.cpp, {plugin}"]
            yield f"H100, {plugin}, {row['name']}", over(*speeds, "prefill", "decode")
    row = table(page, "opdock", "PyTorch")[0]
    yield "CPU, LoRA on 135M", over(row["opdock"], row["PyTorch"], "training")
    row = table(page, "CUDA", "PyTorch")[0]
    for plugin in ("Vulkan", "CUDA"):
        yield f"H100, {plugin}, all of 135M", over(row[plugin], row["PyTorch"], "training")


def main() -> None:
    groups = list(bars((DOCS / "benchmarks.md").read_text()))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "opdock", "font.size": 8})
    figure, axes = plt.subplots(figsize=(8, 6.5), layout="constrained")
    top, middles, legend = 0.0, [], {}
    for _, ratios in groups:
        middles.append(top + (len(ratios) - 1) / 2)
        for kind, ratio in ratios.items():
            legend[kind] = axes.barh(top, ratio - 1, left=1, height=0.9, color=COLOURS[kind])
            axes.bar_label(legend[kind], [f"{ratio:.2f}×"], padding=2, fontsize=7)
            top += 1
        top += 0.7
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(middles, [name for name, _ in groups])
    axes.set(xscale="log", xlim=(0.25, 8), ylim=(top, -1))
    axes.set_xticks([0.25, 0.5, 1, 2, 4, 8], ["0.25×", "0.5×", "1×", "2×", "4×", "8×"])
    axes.minorticks_off()
    axes.set_xlabel("opdock's speed over llama.cpp's; for training, over PyTorch's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(legend.values(), legend.keys(), loc="lower left", frameon=False)
    figure.savefig(DOCS / "ratios.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
