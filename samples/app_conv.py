"""Filters a picture on the cluster, and writes the result."""

from options import add_cluster_options, connect, run_main

# isort: split
import argparse
import sys
from pathlib import Path

import numpy as np
from pictures import Picture, format_of, read_picture, write_picture

from master import Cluster

BELL = np.exp(-(np.linspace(-2.5, 2.5, 11) ** 2) / 2)
FILTERS = {
    "sharpen": [[0, -1, 0], [-1, 5, -1], [0, -1, 0]],
    "blur": np.outer(BELL, BELL) / BELL.sum() ** 2,
    "edges": [[-1, -1, -1], [-1, 8, -1], [-1, -1, -1]],
    "emboss": [[-2, -1, 0], [-1, 1, 1], [0, 1, 2]],
}


def rings() -> Picture:
    y, x = np.mgrid[-1:1:768j, -1:1:1024j]
    planes = [np.sin(turns * (x * x + y * y)) > 0 for turns in (20, 31, 47)]
    return Picture(np.dstack(planes).astype(np.uint8) * 160 + 40)


def filtered(cluster: Cluster, values: np.ndarray, name: str) -> np.ndarray:
    """Of the same type as `values`."""
    taps = np.array(FILTERS[name], np.float32)
    planes = values.astype(np.float32).transpose(2, 0, 1)
    # Repeating the border keeps it from going dark, as it would with zeros around it.
    planes = np.pad(planes, [(0, 0), *[(len(taps) // 2,) * 2] * 2], "edge")
    planes = cluster.conv2d(planes, np.tile(taps, (len(planes), 1, 1, 1)), groups=len(planes))
    if values.dtype.kind != "f":
        limits = np.iinfo(values.dtype)
        # As a float, the upper limit may round up, and then it would wrap around.
        most = limits.max if float(limits.max) == limits.max else np.nextafter(limits.max / 1, 0)
        planes = planes.astype(float).round().clip(limits.min, most)
    return planes.transpose(1, 2, 0).astype(values.dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("picture", nargs="?", help="default: a test pattern")
    add(
        "output",
        nargs="?",
        type=Path,
        help="default: filtered.png, or .tif where PNG cannot hold it",
    )
    add("--filter", choices=FILTERS, default="sharpen")
    add("--flatten", action="store_true", help="make it 8-bit, with white where it is transparent")
    add_cluster_options(parser)
    options = parser.parse_args()

    picture = read_picture(options.picture) if options.picture else rings()
    if options.flatten:
        picture = picture.flattened()
    elif picture.was_deeper:
        print(
            f"{options.picture}: only 8 of its 16 bits are read; a PNG or plain TIFF keeps all",
            file=sys.stderr,
        )
    suits_png = picture.values.dtype in (np.uint8, np.uint16)
    output = options.output or Path("filtered.png" if suits_png else "filtered.tif")
    format_of(output)  # better refused before the work than after
    with connect(options, split="auto") as cluster:
        values = filtered(cluster, picture.values, options.filter)
        print(cluster.last_run)

    write_picture(picture._replace(values=values), output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    run_main(main)
