#!/usr/bin/env python3
"""Draw the README's chart from the table in docs/performance.md.

    chart.py docs/performance.md > docs/speed.svg
"""

import sys
from html import escape
from pathlib import Path

WIDTH, LEFT, UNIT, TOP, ROW, BAR = 720, 215, 165, 64, 44, 15
BATON, VLLM, INK = "#1f7ae0", "#a4adb8", "#1c232b"


def throughputs(page: str) -> list[tuple[str, int, int]]:
    """The first table's rows of tokens a second, as (workload, Baton, vLLM)."""
    table = page[page.index("\n|") :].split("\n\n")[0]
    rows = [[cell.strip(" *") for cell in line.split("|")[1:]] for line in table.split("\n")[3:]]
    return [
        (name, int(ours.replace(",", "")), int(theirs.replace(",", "")))
        for name, figure, ours, theirs, *_ in rows
        if "tokens/s" in figure
    ]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def bar(y: float, ratio: float, colour: str, label: str) -> str:
    shape = f'<rect x="{LEFT}" y="{y}" width="{UNIT * ratio:.0f}" height="{BAR}" fill="{colour}"/>'
    return shape + text(LEFT + UNIT * ratio + 6, y + BAR - 3, label, 'font-size="12"')


def draw(rows: list[tuple[str, int, int]]) -> str:
    height = TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'font-family="sans-serif" font-size="13" fill="{INK}">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(16, 26, "Qwen3-30B-A3B FP8 on one H100", 'font-size="16" font-weight="bold"'),
        text(16, 45, "Tokens a second through HTTP. Each pair of bars is scaled to vLLM's."),
    ]
    for index, (name, ours, theirs) in enumerate(rows):
        y = TOP + ROW * index
        parts.append(text(LEFT - 10, y + BAR + 5, name, 'text-anchor="end"'))
        parts.append(bar(y, ours / theirs, BATON, f"{ours:,} ({ours / theirs:.2f}x)"))
        parts.append(bar(y + BAR + 2, 1, VLLM, f"{theirs:,}"))
    for x, colour, name in [(WIDTH - 150, BATON, "Baton"), (WIDTH - 80, VLLM, "vLLM")]:
        parts.append(f'<rect x="{x}" y="14" width="12" height="12" fill="{colour}"/>')
        parts.append(text(x + 17, 25, name))
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(draw(throughputs(Path(sys.argv[1]).read_text())))
