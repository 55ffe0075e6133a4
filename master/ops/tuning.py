"""Picks each device's matmul variant by timing them, once for each model and driver."""

from __future__ import annotations

import asyncio
import hashlib
import json
import logging
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import platformdirs

from ..errors import BuildError, ClusterError, KernelError
from ..net.outcome import Outcome
from ..plan.tiles import Extent
from ..runtime.context import Context
from ..runtime.device import RemoteDevice
from ..runtime.execute.dispatch import Dispatch
from ..runtime.fleet import Fleet, Scope
from ..runtime.memory.buffer import Buffer
from ..runtime.queue.operation import Operation
from .builtin import Tuned
from .gemm import Variant, candidates
from .product import Operand, ProductJob

log = logging.getLogger("clspan")

# Multiples of every register tile. Devices differ a millionfold, so the size grows to suit.
_SIZES = (24, 48, 96, 192, 384, 768, 1536, 3072)
_LEAST_ON_CPU = 96  # smaller ones would take the program for thin products
_LONG_ENOUGH_SECONDS = 0.008
_SECONDS_PER_VARIANT = 0.15
_MOST_REPEATS = 5

# By variant, for one compute unit that works all the time. 0 if the variant does not build.
Rates = dict[str, float]


class Tuner:
    def __init__(self, fleet: Fleet, dtype: np.dtype) -> None:
        self._fleet, self._dtype = fleet, dtype
        self._measuring: dict[str, tuple[RemoteDevice, Outcome, asyncio.Future[None]]] = {}

    @classmethod
    def of(cls, context: Context, dtype: np.dtype) -> Tuner:
        tuner: Tuner = context.memos.setdefault((cls, dtype), cls(context.fleet, dtype))
        return tuner

    async def tuned_for(self, device: RemoteDevice) -> Tuned:
        """Finds the fastest variant whose binary on this device passes its known-answer check."""
        key = Tuner, self._dtype
        if key not in device.memos:
            variants = {variant.name: variant for variant in candidates(device.traits, self._dtype)}
            if not variants:
                raise KernelError(f"it does not support {self._dtype}")
            rates = await self._rates(device, list(variants.values()))
            for name in sorted(filter(rates.get, rates), key=rates.__getitem__, reverse=True):
                try:
                    await device.build(variants[name].source)
                except BuildError as error:
                    problem = error
                else:
                    device.memos.setdefault(
                        key, Tuned(variants[name], rates[name] * _units(device))
                    )
                    break
            else:
                raise problem
        tuned: Tuned = device.memos[key]
        return tuned

    async def _rates(self, device: RemoteDevice, variants: list[Variant]) -> Rates:
        """Loads or measures the variants' rates.

        Like devices share one measurement, which goes on even if its caller is cancelled.
        """
        room = min(device.memory.capacity // 8, device.traits.largest_buffer // 2)
        sizes = [n for n in _SIZES if n * n * self._dtype.itemsize <= room] or [_SIZES[0]]
        if device.traits.type == "cpu":
            sizes = [n for n in sizes if n >= _LEAST_ON_CPU] or sizes
        sources = [(variant.source.text, variant.source.options) for variant in variants]
        identity = repr((device.traits.arithmetic, sources, min(sizes[-1], 768)))
        name = hashlib.sha256(identity.encode()).hexdigest()[:24]
        path = platformdirs.user_cache_path("clspan") / "tuning" / f"{name}.json"
        while len(rates := _load(path, variants)) < len(variants):
            if name not in self._measuring:
                outcome = Outcome()
                task = asyncio.ensure_future(self._measure(device, variants, sizes, path, outcome))
                self._measuring[name] = device, outcome, task
            measured_on, outcome, _ = self._measuring[name]
            await outcome.settled()
            if not outcome.error:
                return dict(outcome.value)
            if self._measuring.get(name, (None, None))[1] is outcome:
                del self._measuring[name]
            if measured_on is device:
                raise outcome.error
        return rates

    async def _measure(
        self,
        device: RemoteDevice,
        variants: list[Variant],
        sizes: list[int],
        path: Path,
        outcome: Outcome,
    ) -> None:
        """Times the variants that the cache lacks.

        One that fails for another reason than its build, such as crashes or a lack of memory, is
        left out of the cache, and so gets another try in the next cluster.
        """
        log.warning(
            "clspan: tuning %s matmul for %s (%s), once; the result is kept in %s",
            *(self._dtype, device.name, device.traits.model, path.parent),
        )
        rates, is_sized = _load(path, variants), False
        try:
            for variant in [each for each in variants if each.name not in rates]:
                try:
                    await device.build(variant.source)
                    while (await self._time(device, variant, sizes[0])) < _LONG_ENOUGH_SECONDS:
                        if is_sized or len(sizes) == 1:
                            break
                        del sizes[0]
                    rates[variant.name] = await self._rate(device, variant, sizes[0])
                    is_sized = True
                except (BuildError, KernelError) as error:
                    log.warning("clspan: %s cannot use %s: %s", device.name, variant.name, error)
                    if variant is variants[-1] and not any(rates.values()):
                        raise
                    if isinstance(error, BuildError):
                        rates[variant.name] = 0
            _save(path, rates)
            outcome.settle(rates)
        except Exception as error:
            outcome.settle(error=error)
        finally:
            outcome.settle(error=ClusterError("tuning was cancelled"))

    async def _rate(self, device: RemoteDevice, variant: Variant, n: int) -> float:
        deadline = time.monotonic() + _SECONDS_PER_VARIANT
        times = [await self._time(device, variant, n)]
        while len(times) < _MOST_REPEATS and time.monotonic() < deadline:
            times.append(await self._time(device, variant, n))
        return Extent(1, n, n, n).work / min(times) / _units(device)

    async def _time(self, device: RemoteDevice, variant: Variant, n: int) -> float:
        async def fixed(_: RemoteDevice) -> Tuned:
            return Tuned(variant, device.nominal_speed)

        buffers = [Buffer.zeros(n * n * self._dtype.itemsize) for _ in range(3)]
        a, b = (Operand(buffer, 1, n, n, False, np.zeros(1, int)) for buffer in buffers[:2])
        job = ProductJob(a, b, buffers[2], self._dtype, fixed)
        scope = Scope(lambda other: other.name == device.name, False, None, timeout=0)
        operation = Operation(None, f"matmul variant {variant.name}")
        try:
            await Dispatch(job, self._fleet, scope, operation).run()
        finally:
            for buffer in buffers:
                buffer.clear()
        return max(operation.tally.busy.values())


def _units(device: RemoteDevice) -> float:
    return max(device.traits.compute_units, 1) * device.duty


def _load(path: Path, variants: list[Variant]) -> Rates:
    """Reads the cached rates. A damaged file counts as empty, so that they are measured again."""
    try:
        stored = json.loads(path.read_bytes())
        rates = {v.name: float(stored[v.name]) for v in variants if stored.get(v.name, -1) >= 0}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
    return rates if any(rates.values()) else {}


def _save(path: Path, rates: Rates) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            json.dump(rates, draft)
        os.replace(draft.name, path)
    except OSError as error:
        log.warning("clspan: cannot keep the tuning result: %s", error)
