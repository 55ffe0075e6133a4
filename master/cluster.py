"""`Cluster`, the object through which users reach everything else."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import operator
import os
import secrets
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar, Union

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .display import reports
from .display.notebook import watch
from .display.overview import cluster_html
from .display.progress import Progress
from .errors import ClusterError
from .launch.connect import Connector
from .launch.hosted import Workers
from .launch.on_dask import DaskWorkers
from .launch.on_spark import SparkExecutors
from .net.addresses import parse_addresses
from .ops.arrays import ClusterArray
from .ops.habits import refuse_queue, takes_no_queue
from .ops.images import Image
from .plan.hardware import Device, Node
from .runtime.context import Context
from .runtime.fleet import Scope
from .runtime.queue.submissions import Submissions
from .runtime.report import Run, set_renderer

# Each operation is imported at its first use, since `clspan run` connects before it needs any.
if TYPE_CHECKING:
    from .ops.user.program import Program

T = TypeVar("T")
Token = tuple[int, str]  # a process, and a cluster in it
DeviceFilter = Union[str, Callable[[Device], object], None]

_MOST_LOCAL_NODES = 256
_PICKLED: weakref.WeakValueDictionary[Token, Cluster] = weakref.WeakValueDictionary()

set_renderer(reports)


class Cluster:
    """The OpenCL devices of many machines, used as one. docs/api.md describes every option."""

    def __init__(
        self,
        nodes: str | Iterable[str] | None = None,
        *,
        min_nodes: int | None = None,
        timeout: float = 30,
        devices: DeviceFilter = None,
        split: str = "auto",
        key: str | os.PathLike[str] | None = None,
        kernel_timeout: float | None = None,
    ) -> None:
        """Connects to `nodes`, else to those in CLSPAN_NODES, else to those that zeroconf finds."""
        refuse_queue("Cluster()", [nodes])
        addresses = parse_addresses(os.environ.get("CLSPAN_NODES", "") if nodes is None else nodes)
        if nodes is not None and not addresses:
            raise ValueError("the list of nodes is empty; leave it out to find nodes by zeroconf")
        _check_count(min_nodes)
        self._open(
            _scope(devices, split, kernel_timeout, timeout),
            lambda connector, context: connector.connect(context, addresses, key, min_nodes),
        )

    @classmethod
    def local(
        cls,
        n: int = 1,
        *,
        min_nodes: int | None = None,
        timeout: float = 30,
        devices: DeviceFilter = None,
        split: str = "auto",
        key: str | os.PathLike[str] | None = None,
        kernel_timeout: float | None = None,
    ) -> Cluster:
        """Starts `n` nodes that share this machine's cores and end with this process.

        It takes the options of `Cluster()`, though nodes that only it can reach use no key.
        """
        if not max(min_nodes or 1, 1) <= operator.index(n) <= _MOST_LOCAL_NODES:
            raise ValueError(f"n must be from {min_nodes or 1} to {_MOST_LOCAL_NODES}, not {n}")
        return cls.__new__(cls)._open(
            _scope(devices, split, kernel_timeout, timeout),
            lambda connector, context: connector.start_local(context, n),
        )

    @classmethod
    def from_dask(cls, client: Any, **options: Any) -> Cluster:
        """Keeps a node on each worker of a `distributed.Client`. It takes `Cluster()`'s options."""
        return cls._on_workers(DaskWorkers(client), **options)

    @classmethod
    def from_spark(cls, session: Any, **options: Any) -> Cluster:
        """Keeps a node on each executor of a `SparkSession`. It takes `Cluster()`'s options."""
        return cls._on_workers(SparkExecutors(session), **options)

    @classmethod
    def _on_workers(
        cls,
        workers: Workers,
        *,
        min_nodes: int | None = None,
        timeout: float = 30,
        devices: DeviceFilter = None,
        split: str = "auto",
        key: object = None,  # as with `local`, there is no use for the user's
        kernel_timeout: float | None = None,
    ) -> Cluster:
        _check_count(min_nodes)
        return cls.__new__(cls)._open(
            _scope(devices, split, kernel_timeout, timeout),
            lambda connector, context: connector.start_hosted(context, workers, min_nodes),
        )

    @property
    def nodes(self) -> list[Node]:
        """The nodes that are connected now."""
        self._context.engine.check_open()
        return self._context.fleet.nodes(self._context.scope)

    @property
    def devices(self) -> list[Device]:
        """The devices that are connected now, and that this cluster or view may use."""
        self._context.engine.check_open()
        return [device.record for device in self._context.fleet.within(self._context.scope)]

    @property
    def last_run(self) -> Run | None:
        """The report of this thread's latest launch or product."""
        return getattr(self._context.per_thread, "last_run", None)

    def on(self, *places: Node | Device | str | Iterable[Node | Device | str]) -> Cluster:
        """A view that runs only on these nodes and devices, sharing connections and arrays."""
        single = (Node, Device, str)
        listed: list[Any] = []
        for place in places:
            listed += (
                place if isinstance(place, Iterable) and not isinstance(place, single) else [place]
            )
        if not all(isinstance(place, single) for place in listed):
            raise TypeError(f"on() takes nodes, devices or their names, not {listed!r:.200}")
        names = {place if isinstance(place, str) else place.name for place in listed}
        known = {name for device in self.devices for name in (device.name, device.node)}
        if not names or names - known:
            raise ValueError(
                f"on() takes one or more of {sorted(known)}, not {sorted(names - known)}"
            )
        outer = self._context.scope
        scope = dataclasses.replace(
            outer,
            outer=outer,
            admits=lambda d: (d.name in names or d.node in names) and outer.admits(d),
        )
        view = self.__copy__()
        view._context, view._is_view = dataclasses.replace(self._context, scope=scope), True
        return view

    @takes_no_queue
    def matmul(self, a: ArrayLike | ClusterArray, b: ArrayLike | ClusterArray) -> Any:
        """As `numpy.matmul`, for float32 and float64. Given a cluster array, it returns one."""
        from .ops.matmul import matmul

        return matmul(self._context, a, b)

    def conv2d(
        self,
        x: ArrayLike | ClusterArray,
        w: ArrayLike | ClusterArray,
        bias: ArrayLike | ClusterArray | None = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
    ) -> Any:
        """As `torch.nn.functional.conv2d`. Given a cluster array, it returns one."""
        from .ops.conv2d import conv2d

        return conv2d(self._context, x, w, bias, stride, padding, dilation, groups)

    @takes_no_queue
    def evaluate(self, expression: str, /, **operands: Any) -> Any:
        """Computes an expression in OpenCL C for each element, as one kernel.

        The operands are arrays, which are broadcast, and numbers: `evaluate("a * k", a=x, k=2)`.
        """
        from .ops.arithmetic.evaluating import evaluate

        return evaluate(self._context, expression, operands)

    @takes_no_queue
    def program(
        self, source: str | os.PathLike[str], options: str | Sequence[str] | None = ""
    ) -> Program:
        """Builds OpenCL C, given as text or as a `pathlib.Path`."""
        from .ops.user.program import Program

        return Program(self._context, source, options)

    @takes_no_queue
    def array(self, values: ArrayLike, dtype: DTypeLike | None = None) -> ClusterArray:
        """Copies `values` to the nodes."""
        self._context.engine.check_open()
        values = np.asarray(values, dtype)
        array = ClusterArray(self._context, values.shape, values.dtype.newbyteorder("="))
        array.set(values)
        return array

    @takes_no_queue
    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = np.float64) -> ClusterArray:
        """Makes a cluster array of zeros."""
        return ClusterArray(self._context, shape, dtype)

    @takes_no_queue
    def image(self, values: ArrayLike | ClusterArray, normalized: bool | None = None) -> Image:
        """Makes an image that shares the bytes of a cluster array or a NumPy array.

        Integers are `normalized` to 0..1 or -1..1. By default they are if a kernel wants floats.
        """
        self._context.engine.check_open()
        return Image(values if isinstance(values, ClusterArray) else np.asarray(values), normalized)

    def submit(self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Makes the call in another thread, and returns its future."""
        self._context.engine.check_open()
        if not callable(call):
            raise TypeError(f"submit() takes a function and its arguments, not {call!r:.80}")
        return self._submissions.submit(functools.partial(call, *args, **kwargs))

    def finish(self) -> None:
        """Waits for submitted calls and queued work, and raises the first error of the latter."""
        self._submissions.wait()
        self._context.engine.finish()

    def close(self) -> None:
        """Waits for queued work, then disconnects. Closing a view only waits."""
        try:
            if not self._context.engine.closed:
                self.finish()
                for holder in () if self._is_view else list(self._context.state_holders):
                    holder.withdraw()
        finally:
            self._shut_down()

    def __enter__(self) -> Cluster:
        self._context.engine.check_open()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind:  # queued work is abandoned, so that nothing delays or hides this error
            self._shut_down()
        else:
            self.close()

    def __repr__(self) -> str:
        if self._context.engine.closed:
            return "<closed cluster>"
        return f"<cluster of {', '.join(device.name for device in self.devices) or 'no devices'}>"

    def _repr_html_(self) -> str:
        return cluster_html(self._context)

    def __copy__(self) -> Cluster:
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self), _name=secrets.token_hex(8))
        return twin

    def __deepcopy__(self, memo: object) -> Cluster:
        """Returns the same cluster, since connections cannot be copied."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles a reference that works only in this process, which is enough for hashing."""
        return _unpickle, (self._token(),)

    def _token(self) -> Token:
        """Returns a name by which `recall` finds this cluster while it is alive."""
        token = os.getpid(), self._name
        _PICKLED[token] = self
        return token

    def _open(self, scope: Scope, connect: Callable[[Connector, Context], None]) -> Cluster:
        """Starts the runtime, and then calls `connect` to bring in the first nodes."""
        self._context = Context.start(scope, Progress)
        connector = Connector(self._context.fleet, scope)
        self._is_view, self._name = False, secrets.token_hex(8)
        self._submissions = Submissions()
        self._disconnect = weakref.finalize(
            self._context.keep_alive, self._context.engine.shut_down, connector.close
        )
        try:
            connect(connector, self._context)
        except BaseException:
            self._shut_down()
            raise
        watch(self._context, self._disconnect, self._submissions.shut_down)
        return self

    def _shut_down(self) -> None:
        if not self._is_view:
            self._disconnect()
            self._submissions.shut_down()
            self._context.engine.join()


def recall(token: Token | None) -> Cluster | None:
    """The cluster that was pickled as `token`, if it is open in this process."""
    cluster = _PICKLED.get(token) if token and token[0] == os.getpid() else None
    return None if cluster is None or cluster._context.engine.closed else cluster


def _unpickle(token: Token) -> Cluster:
    if not (cluster := recall(token)):
        raise ClusterError("a cluster can be unpickled only in its own process, while it is open")
    return cluster


def _check_count(min_nodes: int | None) -> None:
    if min_nodes is not None and operator.index(min_nodes) < 0:
        raise ValueError(f"min_nodes cannot be {min_nodes}")


def _scope(
    devices: DeviceFilter, split: str, kernel_timeout: float | None, timeout: float
) -> Scope:
    """Checks the options that all the constructors take, and gathers them."""
    if split not in ("auto", "always"):
        raise ValueError(f"split must be 'auto' or 'always', not {split!r}")
    for name, seconds in ("timeout", timeout), ("kernel_timeout", kernel_timeout or 0):
        if not isinstance(seconds, numbers.Real):
            raise TypeError(f"{name} is a number of seconds, not {seconds!r}")
        if not float(seconds) >= 0:
            raise ValueError(f"{name} cannot be {seconds}")
    if kernel_timeout == 0:
        raise ValueError("kernel_timeout must be above 0, or None for no limit")
    if not (devices is None or callable(devices) or devices in ("cpu", "gpu", "accelerator")):
        raise ValueError(f"devices must be 'gpu', 'cpu' or a predicate, not {devices!r}")
    admits = devices if callable(devices) else lambda device: devices in (None, device.type)
    year = 365 * 24 * 3600.0  # as good as forever, which timers do not take
    limit = kernel_timeout and min(float(kernel_timeout), year)
    return Scope(admits, split == "always", limit, min(float(timeout), year))
