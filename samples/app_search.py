"""Finds the texts in a folder that are nearest in meaning to each query."""

from __future__ import annotations

from options import add_cluster_options, connect, positive, run_main

# isort: split
import argparse
import contextlib
import sys
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from embedding import REPOSITORY, Embedder, find_model, unit
from folders import printable
from texts import Passage, cut, read_texts, tidied

INDENT = " " * 9


class Index:
    def __init__(self, texts: dict[Path, str], embedder: Embedder) -> None:
        self.embedder = embedder
        self.passages = [
            Passage(path, *part)
            for path, text in texts.items()
            for part in cut(text, embedder.fits)
        ]
        self.vectors = embedder.embed([passage.text for passage in self.passages])

    def search(self, query: str, count: int) -> list[tuple[float, Passage]]:
        """The best passage of each of the best files, with its cosine to the query."""
        parts = [text for _, text in cut(query, self.embedder.fits)]
        scores = self.vectors @ unit(self.embedder.embed(parts).sum(axis=0))
        best: dict[Path, tuple[float, Passage]] = {}
        for row in np.argsort(-scores, kind="stable"):
            best.setdefault(self.passages[row].path, (float(scores[row]), self.passages[row]))
            if len(best) == count:
                break
        return list(best.values())


def cleaned(query: str) -> str:
    """A tokenizer refuses the stand-ins that Python keeps for bytes that it could not decode."""
    return " ".join(tidied(query.encode(errors="replace").decode()).split())


def typed_queries() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from sys.stdin
        return
    with contextlib.suppress(ImportError):  # Windows has none
        import readline  # noqa: F401  (it gives `input` editing and a history)
    print("Type a query, or Ctrl-D to end.")
    with contextlib.suppress(EOFError):
        while True:
            yield input("\n> ")
    print()


def encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name} is not an encoding, as cp1251 is") from None
    return name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="of plain text files, or one file")
    add("queries", nargs="*", default=[], metavar="query", help="default: each line that is typed")
    add("--top", type=positive, default=5, help="files to show for each; default: %(default)s")
    add("--model", type=Path, help=f"has an ONNX file and tokenizer.json; default: {REPOSITORY}")
    add("--encoding", type=encoding, default="cp1252", help="if not UTF-8; default: %(default)s")
    add_cluster_options(parser)
    options = parser.parse_intermixed_args()
    if not all(map(cleaned, options.queries)):
        parser.error("a query is empty")

    texts, files = read_texts(options.folder, options.encoding), find_model(options.model)
    with connect(options, split="auto") as cluster:
        began = time.perf_counter()
        index = Index(texts, Embedder(*files, cluster))
        counts = f"{len(index.passages)} passages of {len(texts)} files"
        print(f"Embedded {counts} in {time.perf_counter() - began:.1f} s", file=sys.stderr)
        for query in filter(None, map(cleaned, options.queries or typed_queries())):
            if options.queries or not sys.stdin.isatty():
                print(printable(query))
            for score, passage in index.search(query, options.top):
                print(f"  {score:5.2f}  {printable(passage.path)}:{passage.line}")
                print(textwrap.indent(textwrap.fill(printable(passage.text), 90), INDENT))


if __name__ == "__main__":
    run_main(main)
