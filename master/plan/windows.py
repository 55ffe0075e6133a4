"""Sliding windows, and how to cut a convolution into tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .tiles import ceiling, even_parts

# A device that is sent its input only once still reads it again for each part of the filters.
_SHARE_OF_READING_AGAIN = 0.05


class Window1D(NamedTuple):
    """A sliding window along one axis of an image."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # padding
    after: int = 0

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def outputs(self, length: int) -> int:
        return (length + self.before + self.after - self.reach) // self.stride + 1

    def padded_to_same(self, length: int, odd_one_first: bool = False) -> Window1D:
        """Pads it so that there is an output for each stride of the input."""
        needed = max((ceiling(length, self.stride) - 1) * self.stride + self.reach - length, 0)
        before = (needed + odd_one_first) // 2
        return self._replace(before=before, after=needed - before)

    def inputs_for(self, outputs: range, length: int) -> tuple[range, Window1D]:
        """The inputs that those outputs see, at least one, and the window as it lies on them."""
        first = outputs.start * self.stride - self.before
        end = first + (len(outputs) - 1) * self.stride + self.reach
        start = min(max(first, 0), length - 1)
        stop = max(min(end, length), start + 1)
        return range(start, stop), self._replace(before=start - first, after=end - stop)


Windows = tuple[Window1D, Window1D]  # down, and across
POINT: Windows = Window1D(), Window1D()


class ConvShape(NamedTuple):
    """The sizes of a convolution. `inputs` and `outputs` count one group's channels."""

    images: int
    height: int
    width: int
    groups: int
    inputs: int
    outputs: int
    windows: Windows

    @property
    def input_shape(self) -> tuple[int, int, int, int]:
        return self.images, self.groups * self.inputs, self.height, self.width

    @property
    def filter_shape(self) -> tuple[int, int, int, int]:
        return self.groups * self.outputs, self.inputs, self.windows[0].taps, self.windows[1].taps

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        down, across = self.windows
        channels = self.groups * self.outputs
        return self.images, channels, down.outputs(self.height), across.outputs(self.width)

    @property
    def pixels(self) -> int:
        """The number of pixels in the output."""
        return self.images * math.prod(self.output_shape[2:])

    @property
    def taps(self) -> int:
        return self.windows[0].taps * self.windows[1].taps

    @property
    def depth(self) -> int:
        """The number of terms in each sum."""
        return math.prod(self.filter_shape[1:])


class ConvPiece(NamedTuple):
    """Part of a layer's output, what it reads, and the smaller layer that makes it."""

    images: range
    channels: range
    rows: range
    input_channels: range
    input_rows: range
    layer: ConvShape


class Cuts(NamedTuple):
    """Into how many parts a layer is cut: its images and their rows, and its output channels."""

    space: int
    channels: int


def cut_layer(layer: ConvShape, cuts: Cuts, unit: int) -> list[ConvPiece]:
    """Cuts a layer into pieces, ordered by channels so that a run of them needs few filters."""
    down, across = layer.windows
    pieces = []
    for channels in _channel_parts(layer, cuts.channels, unit):
        groups = range(channels.start // layer.outputs, ceiling(channels.stop, layer.outputs))
        inputs = range(groups.start * layer.inputs, groups.stop * layer.inputs)
        for images, rows in _space_parts(layer, cuts.space):
            seen, window = down.inputs_for(rows, layer.height)
            if len(rows) == layer.output_shape[2] and 2 * len(seen) > layer.height:
                # Whole planes are read where they lie, with no copy.
                seen, window = range(layer.height), down
            sizes = len(images), len(seen), layer.width, len(groups), layer.inputs
            part = ConvShape(*sizes, len(channels) // len(groups), (window, across))
            pieces.append(ConvPiece(images, channels, rows, inputs, seen, part))
    return pieces


def choose_cuts(
    layer: ConvShape, wanted: int, devices: int, unit: int, fits: Callable[[ConvShape], bool]
) -> Cuts | None:
    """Of the ways to get `wanted` pieces that fit, the one that sends the devices least."""
    _, filters, rows, _ = layer.output_shape
    most_space = layer.images * rows
    wanted = min(wanted, most_space * filters)
    counts = {min(2**power, filters) for power in range(filters.bit_length() + 1)}
    counts |= {min(count, filters) for count in (devices, wanted)}
    best, least = None, math.inf
    first_tries = (Cuts(ceiling(wanted, len(_channel_parts(layer, n, unit))), n) for n in counts)
    for sent, (space, channels) in sorted(
        (elements_sent(layer, c, devices), c) for c in first_tries
    ):
        if sent >= least:  # finer cuts only send more
            break
        widest = len(_channel_parts(layer, channels, unit)[0])
        while space <= most_space and not fits(_largest(layer, space, widest)):
            space = 2 * space if space == most_space else min(2 * space, most_space)
        cuts = Cuts(space, channels)
        if space <= most_space and (sent := elements_sent(layer, cuts, devices)) < least:
            best, least = cuts, sent
    return best


def elements_sent(layer: ConvShape, cuts: Cuts, devices: int) -> float:
    """Estimates the elements sent to the devices, if each takes an equal run of the pieces."""
    bands = ceiling(cuts.space, layer.images)
    down, rows = layer.windows[0], layer.output_shape[2]
    seen = sum(len(down.inputs_for(band, layer.height)[0]) for band in even_parts(rows, bands))
    inputs = math.prod(layer.input_shape) * (seen / layer.height if bands > 1 else 1)
    readers = max(cuts.channels / layer.groups, 1)  # of each input
    inputs *= min(readers, devices) + _SHARE_OF_READING_AGAIN * (readers - 1)
    return inputs + math.prod(layer.filter_shape) * max(devices / cuts.channels, 1)


def _space_parts(layer: ConvShape, count: int) -> list[tuple[range, range]]:
    """Cuts the images into parts, and into bands of rows only when there are too few images."""
    bands = even_parts(layer.output_shape[2], ceiling(count, layer.images))
    return list(itertools.product(even_parts(layer.images, count), bands))


def _channel_parts(layer: ConvShape, count: int, unit: int) -> Sequence[range]:
    """Cuts the output channels into parts that are whole groups or lie within one.

    None is longer than the first.
    """
    if count <= layer.groups:
        return even_parts(layer.groups * layer.outputs, count, layer.outputs)
    each = ceiling(count, layer.groups)
    parts = even_parts(layer.outputs, each, unit if each * unit <= layer.outputs else 1)
    starts = range(0, layer.groups * layer.outputs, layer.outputs)
    return [range(start + part.start, start + part.stop) for start in starts for part in parts]


def _largest(layer: ConvShape, space: int, channels: int) -> ConvShape:
    """A layer as large as any piece."""
    down, across = layer.windows
    rows = ceiling(layer.output_shape[2], ceiling(space, layer.images))
    needed = (rows - 1) * down.stride + down.reach
    if rows < layer.output_shape[2] or 2 * needed <= layer.height:
        height = min(needed, layer.height)
        down = down._replace(before=0, after=needed - height)
        layer = layer._replace(height=height, windows=(down, across))
    groups = ceiling(channels, layer.outputs)
    images = ceiling(layer.images, space)
    return layer._replace(images=images, groups=groups, outputs=channels // groups)
