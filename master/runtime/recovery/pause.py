"""Recovers a log's arrays, and perhaps takes a checkpoint, while no operation runs on them."""

from __future__ import annotations

import asyncio
import logging

from ...errors import ClusterError
from ...net.outcome import Outcome
from ..fleet import Fleet
from .checkpoint import take_checkpoint
from .log import Log
from .replay import Recovery
from .retries import MOST_FAILURES, counts_as_failure

logger = logging.getLogger("clspan")


class Pause:
    """A time in which the journal lets no operation start on one log's arrays."""

    def __init__(self, log: Log, fleet: Fleet) -> None:
        self.ended = Outcome()
        self.drained = Outcome()  # settled once the operations that were running have stopped
        self.recovery = Recovery(log, fleet)
        self._log = log
        self._wants_checkpoint = False

    def request_checkpoint(self) -> None:
        """Has a checkpoint taken before the pause ends."""
        self._wants_checkpoint = True

    async def run(self) -> None:
        """Waits for running operations, recovers what is lost, and takes any checkpoint."""
        try:
            if self._log.running:
                await self.drained.settled()
            await self.recovery.run()
            if self._wants_checkpoint:
                await self._take_checkpoint()
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # the master is out of memory, or `devices=` has raised
            logger.exception("clspan: cluster arrays could not be recovered")
            self._log.abandon(error)

    async def _take_checkpoint(self) -> None:
        log, failures = self._log, 0
        while failures < MOST_FAILURES:
            try:
                return await take_checkpoint(log)
            except (ClusterError, MemoryError) as error:
                failures += counts_as_failure(error, log.buffers)
                problem = repr(error)
            await self.recovery.run()
        logger.warning("clspan: a checkpoint failed, so the log goes on growing: %s", problem)
        log.clear_racy()  # or those who wait to read would ask for ever
