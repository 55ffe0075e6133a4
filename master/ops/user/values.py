"""The arguments that a kernel gets by value: those given here, and those in 0-d cluster arrays."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from node.scalars import packed

from ...analysis.frontend.parameters import Parameter, ValueType
from ...errors import ScalarError
from ...plan.regions import Region
from ...plan.tasks import ByValue, Read
from ...runtime.context import Context
from ...runtime.memory.buffer import Buffer
from ...runtime.tally import Traffic
from ..arrays import ClusterArray


class HeldValue(NamedTuple):
    """A 0-d cluster array that is passed by value."""

    buffer: Buffer
    start: int
    dtype: np.dtype[Any]
    parameter: Parameter
    stays: bool  # the nodes read it as they launch; otherwise the master fetches it to plan

    @classmethod
    def of(
        cls, context: Context, array: ClusterArray, parameter: Parameter, is_indexing: bool
    ) -> HeldValue:
        """Raises TypeError if no value of the array's type could suit the parameter."""
        if array.ndim:
            raise TypeError(
                f"it takes one value, not a cluster array of shape {array.shape}; "
                "a 0-d one would do"
            )
        declared, dtype = parameter.value, array.dtype
        if dtype is not declared.scalar or declared.lanes > 1:
            value_bytes(declared, np.zeros((), dtype))
        is_number = declared.scalar is not None and declared.lanes == 1 and dtype.kind in "biuf"
        stays = is_number and not is_indexing
        return cls(array._buffer_for(context), array._start, dtype, parameter, stays)

    @property
    def region(self) -> Region:
        return Region.span(self.start, self.start + self.dtype.itemsize)

    def as_argument(self) -> Read:
        """What a launch names, if the value stays on the nodes."""
        declared = self.parameter.value.scalar
        assert declared is not None
        how = ByValue(self.dtype.str, declared.str, self._described)
        return Read(self.buffer, self.region, by_value=how)

    async def fetch(self, kernel: str, traffic: Traffic) -> bytes:
        """Waits for the value, and packs it as the parameter's type."""
        content = await self.buffer.read(self.region, traffic)
        try:
            return value_bytes(self.parameter.value, content.view(self.dtype)[0])
        except ValueError as error:
            raise ScalarError(f"{kernel}: {self._described}: {error}") from None

    @property
    def _described(self) -> str:
        return f"parameter {self.parameter.name} ({self.parameter.type_name})"


def check_elements(pointee: ValueType, dtype: np.dtype[Any]) -> None:
    """Raises TypeError if items of this dtype are clearly not of that type."""
    if dtype.hasobject or not dtype.isnative:
        raise TypeError(f"the array must hold plain values in native byte order, not {dtype}")
    wanted = pointee.scalar
    if wanted is None:
        if dtype.names and pointee.size and pointee.size != dtype.itemsize:
            raise TypeError(
                f"the struct has {pointee.size} bytes but the array's items have {dtype.itemsize}; "
                "make the dtype with align=True"
            )
        return
    given = _component(dtype)
    if given is None or wanted.itemsize == 1:  # mixed records, or a kernel that works on bytes
        return
    if wanted.kind == "f":
        matches = given == wanted or (wanted.itemsize == given.itemsize == 2)
    else:  # bytes may be packed pixels, and signedness changes no bit
        matches = given.kind != "f" and given.itemsize in (1, wanted.itemsize)
    if not matches:
        raise TypeError(f"it takes {wanted} data, not {dtype}; convert the array with astype")


def _component(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """The one numeric type that an item is made of, if there is one."""
    if dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    if dtype.names:
        kinds = {_component(dtype[name].base) for name in dtype.names}
        return kinds.pop() if len(kinds) == 1 else None
    return None if dtype.kind == "V" else dtype


def value_bytes(declared: ValueType, argument: Any) -> bytes:
    """Packs a scalar, vector or struct. Raises TypeError or ValueError if it does not suit."""
    scalar = declared.scalar
    if isinstance(argument, np.ndarray) and argument.size == 1 and not argument.ndim:
        argument = argument[()]
    if scalar is not None and declared.lanes == 1 and not isinstance(argument, bytes):
        return packed(scalar, argument)
    if scalar is not None and isinstance(argument, (complex, np.complexfloating)):
        argument = argument.real, argument.imag
    is_plain = isinstance(argument, np.ndarray) and argument.dtype.kind in "biuf"
    if scalar is not None and (is_plain or isinstance(argument, (tuple, list))):
        if len(argument) not in (declared.lanes, declared.size // scalar.itemsize):
            raise ValueError(f"it takes {declared.lanes} numbers, not {len(argument)}")
        return b"".join(packed(scalar, each) for each in argument).ljust(declared.size, b"\0")
    if not isinstance(argument, (np.generic, np.ndarray, bytes)):
        raise TypeError(f"it takes a NumPy value of that layout, not {type(argument).__name__}")
    if not isinstance(argument, bytes):
        check_elements(declared, argument.dtype)
        argument = argument.tobytes()
    if len(argument) != (declared.size or len(argument)) or not 0 < len(argument) <= 1 << 16:
        raise TypeError(f"it takes {declared.size or 'some'} bytes, not {len(argument)}")
    return bytes(argument)
