"""Starts, without waiting, what a program's first build would otherwise wait for."""

from __future__ import annotations

import contextlib
import threading

from ..analysis.frontend import libclang
from ..plan.tasks import Source
from ..runtime.context import Context


def start_workers(context: Context) -> None:
    """Has each node load its OpenCL driver, which it does when a device first gets a program."""

    async def start(_: object) -> None:
        for device in context.fleet.within(context.scope):
            device.program(Source("", ""))

    context.engine.call(start)


def start_parser() -> None:
    """Loads libclang in another thread."""

    def load() -> None:
        with contextlib.suppress(Exception):  # the build that needs it will say what is wrong
            # Not `libclang.library`, which two threads must not enter at once.
            libclang.bindings().conf.get_cindex_library()

    threading.Thread(target=load, name="clspan parser", daemon=True).start()
