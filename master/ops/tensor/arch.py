"""Builds the sources and launches of the tensor kernels, to suit one kind of device."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...plan.hardware import Traits
from ...plan.tasks import Derived, Known, Launch, Scratch, Source
from ...plan.tiles import ceiling, round_up
from ...plan.views import View
from ...plan.windows import Windows
from ..gemm import Variant
from ..gemm.cpu import GROUPS_PER_CORE, CpuVariant
from ..gemm.videocore import LANES, VideoCoreVariant
from ..sources import builtin_source
from .activations import IDENTITY, Activation
from .codegen import curve_macro
from .expressions import Expression

_GPU_GROUP, _WARP = 128, 32
_MOST_GROUPS = 65534  # along one dimension
_CPU_BLOCK = 8192  # elements: a smaller block is not worth handing to another core
# Work is done in rounds whose scratch memory is about this large: a CPU's stays in its cache.
_CPU_ROUND_BYTES, _ROUND_BYTES = 16 << 20, 128 << 20


class Epilogue(NamedTuple):
    """Where a convolution writes `activation(sum + residual)`. Both views have a pixel step."""

    y: View
    residual: View | None = None
    activation: Activation = IDENTITY
    program_curve: Expression | None = None  # lets a check run plain ones in a curve's program

    @property
    def curve(self) -> Expression | None:
        """Which build of a program to launch. See `Activation.curve`."""
        return self.program_curve or self.activation.curve

    def parameters(self, stand_in: Any) -> tuple[Any, ...]:
        """The kernels' RESULT_PARAMETERS.

        VC4CL takes no null pointer, so `stand_in` replaces one.
        """
        y, residual, activation, _ = self
        assert y.pixel_step and (not residual or residual.pixel_step)
        added = (residual.buffer, residual.start, residual.pixel_step) if residual else None
        return y.buffer, y.start, y.pixel_step, *(added or (stand_in, 0, 0)), *activation.parameters


@dataclass(frozen=True)
class Arch:
    """A device's architecture as the tensor kernels see it, with methods to make their launches.

    The register tile and vector width are those that won matmul's tuning.
    """

    variant: Variant
    group_limit: int
    round_bytes: int
    widest_vector: int | None = None  # in bytes, on a driver that miscompiles wider ones

    @classmethod
    def of(cls, variant: Variant, traits: Traits, memory: int) -> Arch:
        most = _CPU_ROUND_BYTES * max(traits.compute_units // 2, 1)
        most = min(most if traits.type == "cpu" else _ROUND_BYTES, traits.largest_buffer // 2)
        group_limit = min(traits.max_work_group_size, *traits.max_work_item_sizes[:2])
        widest_vector = 4 * traits.native_vector_width if traits.defect else None
        return cls(variant, group_limit, min(most, memory // 16), widest_vector)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.variant.dtype

    @property
    def is_cpu(self) -> bool:
        return isinstance(self.variant, CpuVariant)

    @property
    def is_videocore(self) -> bool:
        return isinstance(self.variant, VideoCoreVariant)

    @property
    def width(self) -> int:
        """The number of elements in a vector."""
        if isinstance(self.variant, CpuVariant):
            return self.variant.width
        return LANES if self.is_videocore else 4

    @property
    def has_any_vector(self) -> bool:
        """Whether its driver can be trusted with vectors of other types than its reals."""
        return not (self.is_videocore or self.widest_vector)

    @property
    def ragged(self) -> int:
        """A size for checks: a vector and some lanes, as a loop can go wrong on its second turn."""
        return self.width + min(self.width - 1, 3)

    def round_for(self, weight_bytes: int) -> int:
        """The scratch bytes for a round of work.

        Each round reads all the weights, so it grows with them.
        """
        return min(max(self.round_bytes, 2 * weight_bytes), 4 * self.round_bytes)

    def scratch(self, name: str, elements: int) -> Scratch:
        return Scratch(name, elements * self.dtype.itemsize)

    def source(
        self,
        files: Sequence[str],
        check: Callable[[], list[Launch]],
        curve: Expression | None = None,
        *,
        macros: Any = "",
        **tunables: object,
    ) -> Source:
        """Makes a program from files in kernels/, which may use some generated `macros`.

        `check` gives the launches that test a build.
        """
        family = "IS_CPU" if self.is_cpu else "IS_VIDEOCORE" if self.is_videocore else "IS_GPU"
        given = {family: 1, "WIDTH": self.width, **tunables}
        macros += curve_macro(curve, self.width) if curve else ""
        return builtin_source(("tensor_common.cl", *files), self.dtype, given, check, macros)

    def launch(
        self,
        source: Source,
        kernel: str,
        groups: Sequence[int],
        local_size: tuple[int, ...],
        *parameters: Any,
    ) -> Launch:
        global_size = tuple(count * size for count, size in zip(groups, local_size))
        return Launch(source, kernel, global_size, local_size, tuple(map(self._encode, parameters)))

    def over_table(
        self,
        source: Source,
        kernel: str,
        table: tuple[int, int],
        *parameters: Any,
        weight: int = 1,
        width: int | None = None,
    ) -> Launch:
        """Makes a launch that covers a table of (rows, columns), adding TABLE_PARAMETERS.

        Each entry of the table stands for `weight` elements of work.
        """
        (rows, columns), width = table, width or self.width
        vectors = ceiling(columns, width)
        if isinstance(self.variant, CpuVariant):
            blocks = ceiling(rows * columns * weight, _CPU_BLOCK)
            blocks = min(blocks, GROUPS_PER_CORE * self.variant.cores)
            local_size = 1, 1
            each = ceiling(rows, blocks), ceiling(vectors, ceiling(blocks, rows)) * width
        else:
            size = min(self.group_limit, _GPU_GROUP)
            across = 1
            while across < vectors and 2 * across <= (size if rows == 1 else min(size, _WARP)):
                across *= 2
            local_size = across, size // across
            each = 1 if self.is_videocore else ceiling(rows, _MOST_GROUPS * local_size[1]), width
        groups = ceiling(columns, each[1] * local_size[0]), ceiling(rows, each[0] * local_size[1])
        return self.launch(source, kernel, groups, local_size, *parameters, rows, columns, *each)

    def known(self, values: Any) -> Known:
        """Makes an input buffer for a check."""
        return Known(np.ascontiguousarray(values, self.dtype).tobytes())

    def expected(self, values: Any, before: Any = None) -> Known:
        """Makes a check's output buffer, which must end close to `values`.

        It starts as `before`, or NaNs.
        """
        contents = self.known(values).before
        start = b"\xff" * len(contents) if before is None else self.known(before).before
        return Known(start, contents, (self.dtype.str, 1e-3))

    def derived(self, elements: int, launch: Launch) -> Derived:
        return Derived(elements * self.dtype.itemsize, launch)

    def padded(self, count: int) -> int:
        return round_up(count, self.width)

    def _encode(self, parameter: Any) -> Any:
        if isinstance(parameter, float):
            if self.is_videocore:  # it has no infinity
                parameter = min(max(parameter, -3.4e38), 3.4e38)
            with np.errstate(over="ignore"):
                return self.dtype.type(parameter).tobytes()
        return _encode_int(parameter) if isinstance(parameter, (int, np.integer)) else parameter


def program(
    files: Sequence[str], check: Callable[..., list[Launch]], **tunables: Any
) -> Callable[..., Source]:
    """Returns a cached function from an `Arch`, and a curve if there is one, to a source.

    `check` takes the same arguments, and gives the launches that test a build.
    """

    @functools.cache
    def source(arch: Arch, *curve: Expression | None) -> Source:
        return arch.source(files, lambda: check(arch, *curve), *curve, **tunables)

    return source


@functools.lru_cache(maxsize=4096)
def _encode_int(value: int) -> bytes:
    return struct.pack("<i", value)


def image_parameters(x: View) -> tuple[Any, ...]:
    """The kernels' IMAGE_PARAMETERS, for an NCHW view with inner channels."""
    return x.buffer, x.start, x.steps[0], x.steps[2], x.steps[3]


def window_parameters(x: Sequence[int], y: Sequence[int], windows: Windows) -> tuple[int, ...]:
    """The kernels' WINDOW_PARAMETERS, between two NCHW shapes."""
    down, across = windows
    return x[2], y[2], *down[:4], x[3], y[3], *across[:4]
