"""Warns when a kernel changes a fetched copy of a cluster array, and nothing keeps that copy.

The memory of a copy belongs to a `_Fetch`, which ends with the last slice or reshape of it. If that
happens while the caller is still in the launch's call, nobody can have read the kernel's work.
Reference counts would tell sooner, but they differ between Pythons and between ways to call.
"""

from __future__ import annotations

import dis
import sys
import warnings
import weakref
import zlib
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from ..plan.slices import Selection

_MOST_CALLERS = 4
# After a call, these instructions can only return its result or a constant.
_RETURNING = frozenset(["POP_TOP", "LOAD_CONST", "RETURN_VALUE", "RETURN_CONST", "NOP"])


class _CallSite(NamedTuple):
    """An instruction that a frame is running. It does not keep the frame's variables alive."""

    frame: int
    code: CodeType
    offset: int

    @classmethod
    def of(cls, frame: FrameType) -> _CallSite:
        return cls(id(frame), frame.f_code, frame.f_lasti)

    def is_last(self) -> bool:
        """Whether the function does nothing after this instruction but return."""
        later = (each for each in dis.get_instructions(self.code) if each.offset > self.offset)
        telling = (e.opname for e in later if e.opname not in _RETURNING or "RETURN" in e.opname)
        return next(telling, "") in _RETURNING


class _Fetch:
    """Owns the memory of one fetched copy. Every view of the copy has it as its last `base`."""

    _launch: tuple[str, int, list[_CallSite]] | None = None  # the parameter, a checksum, callers

    def __init__(self, values: np.ndarray, array: Any, index: Any) -> None:
        self._bytes = values.reshape(-1).view(np.uint8)
        self._array, self._shape, self._index = weakref.ref(array), array.shape, index
        self.__array_interface__ = self._bytes.__array_interface__

    def lend(self, view: np.ndarray, parameter: str, caller: FrameType | None) -> np.ndarray:
        """Notes a launch that may write the view. Returns a twin that does not keep this alive."""
        if not self._launch:  # a copy that lives to see a second launch was kept
            sites: list[_CallSite] = []
            while caller and len(sites) < _MOST_CALLERS:
                sites.append(_CallSite.of(caller))
                caller = caller.f_back
            self._launch = parameter, zlib.crc32(self._bytes.data), sites
        return self.twin(view)

    def twin(self, view: np.ndarray) -> np.ndarray:
        offset = view.ctypes.data - self._bytes.ctypes.data
        twin: np.ndarray = np.ndarray(view.shape, view.dtype, self._bytes, offset, view.strides)
        twin.flags.writeable = view.flags.writeable
        return twin

    def __del__(self) -> None:
        if self._launch and (frame := sys._getframe().f_back):
            parameter, checksum, sites = self._launch
            if (site := _CallSite.of(frame)) in sites:
                is_unread = all(each.is_last() for each in sites[: sites.index(site)])
                # The analysis only knows that a kernel may write, so the bytes have the last word.
                if is_unread and zlib.crc32(self._bytes.data) != checksum:
                    warnings.warn(self._advice(parameter, frame), RuntimeWarning, stacklevel=2)

    def _advice(self, parameter: str, frame: FrameType) -> str:
        array, index = self._array(), _spelled(self._index)
        variables = [*frame.f_locals.items(), *frame.f_globals.items()]
        names = (k for k, v in variables if v is array is not None and not k.startswith("_"))
        name = next(names, "array")
        copy, instead = f"{name}[{index}]", f"Pass {name}.view[{index}], which shares its bytes"
        if self._index is Ellipsis:
            copy, instead = f"all of {name}", f"Pass {name} itself, or a part from {name}.view"
        elif not Selection(self._shape, 1, self._index).is_one_run:
            instead = (
                f"{name}.view takes only a contiguous run, so keep the copy, and write it back "
                f"with {copy} = copy"
            )
        return (
            f"the kernel's work on {parameter} is lost: it was given a NumPy copy of {copy}, "
            f"and the cluster array has not changed. {instead}."
        )


def marked(values: np.ndarray, array: Any, index: Any) -> np.ndarray:
    """Gives `values`, the C-ordered result of `array[index]`, in a form that launches recognise."""
    if not values.nbytes:
        return values
    return np.asarray(_Fetch(values, array, index)).view(values.dtype).reshape(values.shape)


def lent(given: np.ndarray, written_as: str | None, caller: FrameType | None) -> np.ndarray:
    """Gives the array that a launch is to use in place of this one, whose memory it shares.

    `written_as` describes the parameter, if the kernel may write through it.
    """
    owner: Any = given
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if type(owner) is not _Fetch or not given.size:
        return given
    return owner.lend(given, written_as, caller) if written_as else owner.twin(given)


def _spelled(index: Any) -> str:
    """The index as one would write it between brackets."""
    if isinstance(index, tuple):
        return ", ".join(map(_spelled, index)) or "()"
    if isinstance(index, slice):
        bounds = index.start, index.stop, index.step
        return ":".join("" if each is None else str(each) for each in bounds).removesuffix(":")
    return "..." if index is Ellipsis else str(index)
