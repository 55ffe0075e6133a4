"""The pieces of the HTML that notebooks show. Any text that is not `Markup` is escaped.

Styles are inline, since front ends drop style sheets. Text takes the page's colour and the rest is
translucent, so that any theme suits.
"""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

_GREY = "rgba(128,128,128,0.3)"
_GREEN, _RED = "#009e73", "#d55e00"


class Markup(str):
    """Text that is already HTML."""


def printable(text: str) -> str:
    """Escapes control characters. Nodes choose their own names, which reach terminals and XML."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def card(title: str, summary: str, *parts: str) -> str:
    """Makes the outer box of a report, with a heading."""
    heading = _tag("div", "margin:4px 0 6px", _tag("b", "margin-right:0.6em", title), " ", summary)
    # Without these classes, MathJax would typeset whatever lies between two dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto;line-height:1.5">'
        f"{heading}{''.join(map(_escaped, parts))}</div>"
    )


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    """Makes a table, or nothing if there are no rows."""

    def line(kind: str, cells: Sequence[str]) -> Markup:
        style = f"text-align:left;padding:3px 14px 3px 6px;border-bottom:1px solid {_GREY}"
        return _tag("tr", "background:none", *(_tag(kind, style, cell) for cell in cells))

    if not (lines := [line("td", row) for row in rows]):
        return Markup()
    style = "border-collapse:collapse;table-layout:auto;margin:0 0 10px;color:inherit"
    return _tag("table", style, _tag("thead", "", line("th", headings)), _tag("tbody", "", *lines))


def share(fraction: float) -> Markup:
    """Draws a fraction as a small bar and a percentage."""
    bar = "display:inline-block;height:0.7em"
    filled = round(80 * fraction)
    return _tag(
        "span",
        "white-space:nowrap",
        _tag("span", f"{bar};width:{filled}px;background:{_GREEN}"),
        _tag("span", f"{bar};width:{80 - filled}px;background:{_GREY};margin-right:0.6em"),
        f"{fraction:.1%}",
    )


def notes(lines: Iterable[str]) -> Markup:
    style = f"border-left:3px solid {_GREY};padding-left:8px;margin-bottom:6px"
    return Markup("".join(_tag("div", style, line) for line in lines))


def failure(message: str) -> Markup:
    """Shows an error with its line breaks, since it may hold a compiler's log."""
    style = f"border-left:3px solid {_RED};padding-left:8px;margin-bottom:6px;white-space:pre-wrap"
    lines = (_tag("div", "", line) for line in message.expandtabs().splitlines())
    return _tag("div", f"{style};font-family:monospace", *lines)


def _tag(name: str, style: str, *contents: str) -> Markup:
    opening = f'{name} style="{style}"' if style else name
    return Markup(f"<{opening}>{''.join(map(_escaped, contents))}</{name}>")


def _escaped(text: str) -> str:
    return text if isinstance(text, Markup) else html.escape(printable(str(text)))
