"""A Dask cluster's workers. Nothing is registered with Dask, so nothing can be left there."""

from __future__ import annotations

import asyncio
import os
import re
import warnings
from collections.abc import Collection
from typing import Any

_MEMORY_SHARE = 0.75  # of the worker's limit, as a service takes of RAM


class DaskWorkers:
    def __init__(self, client: Any) -> None:
        if not all(hasattr(client, name) for name in ("run", "nthreads", "asynchronous")):
            raise TypeError(f"from_dask takes a distributed.Client, not {type(client).__name__}")
        if client.asynchronous:
            raise ValueError("from_dask takes a Client that was made without asynchronous=True")
        if client.status != "running":
            raise ValueError(f"the Dask client is {client.status}")
        if getattr(getattr(client.cluster, "_adaptive", None), "minimum", 1) < 1:
            problem = "Dask retires workers whose nodes are busy; use scale(n) or adapt(minimum=n)"
            warnings.warn(problem, stacklevel=3)
        self._client = client

    def current(self, tag: str, pem: str) -> Collection[str]:
        return list(self._client.nthreads())

    def start_node(self, worker: str, tag: str, pem: str) -> dict[str, Any]:
        return dict(self._client.run(_start_here, tag, pem, workers=[worker])[worker])


async def _start_here(tag: str, pem: str, dask_worker: Any) -> dict[str, Any]:
    """Starts a node on this Dask worker, in a thread, so as not to hold up its event loop."""
    from node.hosted import Request, ensure

    limit = dask_worker.memory_manager.memory_limit
    request = Request(
        pem,
        os.path.join(dask_worker.local_directory, f"clspan-{tag}"),
        os.getpid(),
        re.sub(r"\W+", "-", str(dask_worker.name))[-40:],
        dask_worker.state.nthreads,
        int(limit * _MEMORY_SHARE) if limit else None,
        dask_worker.ip,
    )
    return await asyncio.to_thread(ensure, request)
