"""Runs a network on the user's arrays, converting them a part at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..display.progress import Progress
from ..ops.arrays import ClusterArray
from ..ops.tuning import Tuner
from ..plan.tiles import steps_of
from ..runtime.context import Context
from ..runtime.memory.buffer import Buffer
from ..runtime.tally import Tally
from .forward import ForwardJob, ForwardMemo
from .graph.builder import dtype_of
from .graph.network import Network

_CONVERTED_BYTES = 128 << 20  # inputs that need a copy are copied this much at a time


def run_forward(
    context: Context,
    network: Network,
    arrays: Sequence[Any],
    rows: int,
    results: Sequence[np.ndarray],
    memo: ForwardMemo,
) -> None:
    """Runs the network on the arrays, and fills the results.

    A sample is `rows` of each input, or with 0 all of it, and one row of each result.
    """
    dtype, samples = network.real, len(results[0])
    typed = [(arrays[number], dtype_of(view)) for number, view in network.inputs.items()]
    is_ready = all(_is_ready(*each) for each in typed)
    sample_bytes = sum(network.port_bytes[: len(typed)])
    most = samples if is_ready else max(_CONVERTED_BYTES // sample_bytes, 1)
    tally, tuned_for = Tally("predict"), Tuner.of(context, dtype).tuned_for
    with contextlib.closing(Progress()) as progress:
        for part in steps_of(samples, most):
            picked = slice(part.start * rows, part.stop * rows) if rows else ...
            inputs = [
                _buffer(context, x if is_ready else _dense(x[picked], own)) for x, own in typed
            ]
            outputs = [Buffer.borrow(y[part.start : part.stop], is_result=True) for y in results]
            buffers, always_split = (inputs, outputs), context.scope.always_split
            job = ForwardJob(network, len(part), buffers, dtype, tuned_for, always_split, memo)
            progress.begin_part(part.start / samples, len(part) / samples)
            context.run(job, "predict", {*inputs, *network.weights}, outputs, (tally, progress))
            del job, inputs, buffers  # before the next part is converted


def _is_ready(x: Any, dtype: np.dtype[Any]) -> bool:
    is_dense = x.flags.c_contiguous if isinstance(x, np.ndarray) else isinstance(x, ClusterArray)
    is_dense = is_dense and (isinstance(x, np.ndarray) or x.nbytes == x._buffer.nbytes)
    return bool(is_dense and x.dtype == dtype)


def _dense(x: Any, dtype: np.dtype[Any]) -> np.ndarray:
    return np.ascontiguousarray(x.toarray() if hasattr(x, "toarray") else x, dtype)


def _buffer(context: Context, x: Any) -> Buffer:
    return x._buffer_for(context) if isinstance(x, ClusterArray) else Buffer.borrow(x)
