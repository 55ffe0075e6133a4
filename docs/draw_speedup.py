"""Draws the README's picture, speedup.svg, from the table of `lab-growth` in benchmarks.md."""

from __future__ import annotations

import re
from pathlib import Path

PICTURE = Path(__file__).with_name("speedup.svg")
TITLE = "Speed-up on emulated nodes of 3 GFLOP/s, with 100 Mbit links"
JOBS = {  # a row of the table: its label and colour
    "Mandelbrot, 384 wide": ("Mandelbrot: much work, little data", "#0b62c4"),
    "Product, n=1280": ("Matrix product: the link is the limit", "#b85400"),
    "Mandelbrot, 48 wide": ("Tiny Mandelbrot: too brief to split", "#57606a"),
}
WIDTH, HEIGHT, MOST_SPEEDUP = 720, 310, 5


def row(page: str, heading: str) -> list[float]:
    """The numbers in the table row that starts with this cell."""
    cells = re.findall(rf"(?m)^\| {re.escape(heading)} \|(.*)", page)[0]
    return [float(number) for number in re.findall(r"[\d.]+", cells)]


def x(nodes: float) -> float:
    return round(60 + 50 * (nodes - 1), 1)


def y(speedup: float) -> float:
    return round(260 - 42 * speedup, 1)


def text(left: float, baseline: float, words: str, anchor: str, colour: str = "#24292f") -> str:
    place = f'x="{left:g}" y="{baseline:g}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{words}</text>'


def drawing() -> str:
    page = PICTURE.with_name("benchmarks.md").read_text(encoding="utf-8")
    counts = [1, *row(page, "job | 1 node")]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="14">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" rx="6" fill="white"/>',
        f'<g font-weight="bold">{text(24, 28, TITLE, "start")}</g>',
        text(x((1 + counts[-1]) / 2), y(0) + 38, "nodes", "middle"),
        *(text(x(count), y(0) + 20, f"{count:g}", "middle") for count in counts),
    ]
    for level in range(MOST_SPEEDUP + 1):
        parts.append(f'<path d="M{x(1)} {y(level)} H{x(counts[-1])}" stroke="#d8dee4"/>')
        parts.append(text(x(1) - 12, y(level) + 5, str(level), "end"))
    highest_baseline = 0.0  # keeps each label below the one before
    for heading, (label, colour) in JOBS.items():
        times = row(page, heading)
        points = [(x(count), y(times[0] / time)) for count, time in zip(counts, times)]
        path = " ".join(f"{left:g},{top:g}" for left, top in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += (f'<circle cx="{a:g}" cy="{b:g}" r="3.5" fill="{colour}"/>' for a, b in points)
        baseline = max(points[-1][1] + 1, highest_baseline)
        words = f"{times[0] / times[-1]:.1f}&#215; {label}"
        parts.append(text(points[-1][0] + 12, baseline, words, "start", colour))
        highest_baseline = baseline + 18
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    PICTURE.write_text(drawing(), encoding="utf-8")
