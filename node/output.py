"""Passes a worker's standard error on to the node's, and keeps the end of it."""

from __future__ import annotations

import contextlib
import os
import sys
import threading

_KEPT_BYTES, _KEPT_LINES = 2048, 12
_DRAIN_SECONDS = 0.5


class ErrorOutput:
    """It has a thread of its own, so a log that is slow to take the text holds up only the worker.

    The caller gives `descriptor` to the worker, and then closes it.
    """

    def __init__(self) -> None:
        source, self.descriptor = os.pipe()
        self._kept = b""
        self._thread = threading.Thread(target=self._forward, args=(source,), daemon=True)
        self._thread.start()

    def clear(self) -> None:
        self._kept = b""

    def last_lines(self) -> str:
        """Call this once the worker has ended."""
        self._thread.join(_DRAIN_SECONDS)
        return "\n".join(self._kept.decode(errors="replace").strip().splitlines()[-_KEPT_LINES:])

    def _forward(self, source: int) -> None:
        while text := os.read(source, 1 << 16):
            self._kept = (self._kept + text)[-_KEPT_BYTES:]
            with contextlib.suppress(OSError):  # the log is closed, or its disk is full
                while text and sys.__stderr__:
                    text = text[os.write(2, text) :]
        os.close(source)
