"""The loops that the seeded fault runs repeat, each with a twin in NumPy that checks it."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from master import Cluster

SOURCE = """
kernel void stir(global uint *y, global const uint *x)
{
    const int i = get_global_id(0);
    uint value = y[i];
    for (int turn = 0; turn < 64; turn++) value = value * 1664525 + x[i];
    y[i] = value;
}

kernel void blend(global const uint *old, global const uint *u, global uint *v, int n, uint t)
{
    const int x = get_global_id(0), y = get_global_id(1), i = y * n + x;
    if (x == 0 || y == 0 || x == n - 1 || y == n - 1)
        v[i] = u[i] + t;
    else
        v[i] = 3 * old[i] + u[i - 1] + u[i + 1] + u[i - n] + u[i + n];
}

kernel void record(global const uint *u, global uint *h, int middle, int t)
{
    h[t] = 3 * h[t] + u[middle];
}
"""
Arrays = list[np.ndarray]


class Workload:
    """A loop of steps over some arrays, which are cluster arrays if `is_queued`."""

    is_queued = True
    most_steps = 1  # in a round, which ends by reading an array
    tolerance = 0.0

    def __init__(self, cluster: Cluster, numbers: np.random.Generator) -> None:
        self.cluster, self.numbers = cluster, numbers

    def restart(self, values: Arrays) -> None:
        """Makes the arrays anew, with these values."""
        make = self.cluster.array if self.is_queued else np.copy
        self.arrays: list[Any] = [make(each) for each in values]

    def start(self) -> Arrays:
        """The arrays' first values."""
        raise NotImplementedError

    def step(self, t: int) -> None:
        raise NotImplementedError

    def after(self, values: Arrays, t: int) -> Arrays:
        """What a step makes of these values, which stay as they are."""
        raise NotImplementedError

    def latest(self, t: int) -> int:
        """Which array a step writes."""
        return 0

    def read(self, number: int) -> np.ndarray:
        return np.array(self.arrays[number])

    def words(self, *shape: int) -> np.ndarray:
        return self.numbers.integers(1 << 32, size=shape, dtype=np.uint32)

    def small_integers(self, *shape: int) -> np.ndarray:
        return self.numbers.integers(-99, 100, shape).astype(np.float32)


class Updates(Workload):
    """A launch in place. Every fifth is given a NumPy array too."""

    most_steps = 12

    def start(self) -> Arrays:
        self.stir, self.x = self.cluster.program(SOURCE).stir, self.words(1 << 16)
        return [self.words(1 << 16), self.x]

    def step(self, t: int) -> None:
        self.stir(self.x.shape, None, self.arrays[0], self.arrays[1] if t % 5 else self.x)

    def after(self, values: Arrays, t: int) -> Arrays:
        y, x = values
        powers = [pow(1664525, turn, 1 << 32) for turn in range(65)]
        return [y * np.uint32(powers[64]) + x * np.uint32(sum(powers[:64]) % (1 << 32)), x]


class NumpyUpdates(Updates):
    is_queued, most_steps = False, 2


class Stencil(Workload):
    """Three arrays in rotation, with a changing time."""

    most_steps, n = 60, 192

    def start(self) -> Arrays:
        self.program = self.cluster.program(SOURCE)
        return list(self.words(3, self.n, self.n))

    def step(self, t: int) -> None:
        old, u, v = (self.arrays[(t + turn) % 3] for turn in range(3))
        self.program.blend(u.shape, None, old, u, v, self.n, t)

    def after(self, values: Arrays, t: int) -> Arrays:
        old, u = values[t % 3], values[(t + 1) % 3]
        v = u + np.uint32(t)
        around = u[1:-1, :-2] + u[1:-1, 2:] + u[:-2, 1:-1] + u[2:, 1:-1]
        v[1:-1, 1:-1] = 3 * old[1:-1, 1:-1] + around
        return [v if number == self.latest(t) else each for number, each in enumerate(values)]

    def latest(self, t: int) -> int:
        return (t + 2) % 3


class RecordedStencil(Stencil):
    """The stencil, and a second launch whose scalar bears on an index."""

    most_steps, middle = 20, Stencil.n * (Stencil.n + 1) // 2

    def start(self) -> Arrays:
        return [*super().start(), self.words(64)]

    def step(self, t: int) -> None:
        self.program.record((1,), None, self.arrays[t % 3], self.arrays[3], self.middle, t % 64)
        super().step(t)

    def after(self, values: Arrays, t: int) -> Arrays:
        h = values[3].copy()
        h[[t % 64]] = 3 * h[[t % 64]] + values[t % 3].flat[self.middle]
        return super().after([*values[:3], h], t)


class Products(Workload):
    """`x = x @ w`. The factor only permutes and negates, so that the products stay exact."""

    most_steps, sizes = 12, (64, 192, 400)

    def start(self) -> Arrays:
        n = self.numbers.choice(self.sizes)
        self.most_steps = min(self.most_steps, 1600 // n)
        self.order, self.signs = self.numbers.permutation(n), self.numbers.choice([-1, 1], n)
        return [self.small_integers(n, n), np.float32(np.eye(n)[:, self.order] * self.signs)]

    def step(self, t: int) -> None:
        self.arrays[0] = self.cluster.matmul(*self.arrays)

    def after(self, values: Arrays, t: int) -> Arrays:
        return [np.float32(values[0][:, self.order] * self.signs), values[1]]


class NumpyProducts(Products):
    is_queued, most_steps, sizes = False, 1, (192, 500)


class Convolutions(Workload):
    """`x = conv2d(x, w)`. Each channel takes the one before, moved along a diagonal and back."""

    most_steps, tolerance = 12, 0.25  # the values are integers, but Winograd's method rounds

    def start(self) -> Arrays:
        filters = np.zeros((8, 8, 3, 3), np.float32)
        for channel, tap in enumerate([(0, 0), (2, 2), (0, 2), (2, 0)] * 2):
            filters[channel, channel - 1][tap] = self.numbers.choice([-1, 1])
        return [self.small_integers(self.numbers.choice([1, 6]), 8, 24, 24), filters]

    def step(self, t: int) -> None:
        self.arrays[0] = self.cluster.conv2d(*self.arrays, padding=1)

    def after(self, values: Arrays, t: int) -> Arrays:
        x, w = np.pad(values[0], [(0, 0), (0, 0), (1, 1), (1, 1)]), values[1]
        taps = itertools.product(range(3), repeat=2)
        parts = (
            np.einsum("nchw,fc->nfhw", x[..., i : i + 24, j : j + 24], w[..., i, j])
            for i, j in taps
        )
        return [sum(parts), w]


class Training(Workload):
    """A step is an epoch of SGD in eight batches, on a network with one hidden layer."""

    is_queued, most_steps, tolerance = False, 2, 2e-4
    names, batch, rate = ("0.weight", "0.bias", "2.weight", "2.bias"), 48, 0.05

    def start(self) -> Arrays:
        self.x, self.y = self.numbers.standard_normal((2, 8 * self.batch, 16), np.float32)
        shapes = (32, 16), 32, (16, 32), 16
        return [self.numbers.standard_normal(shape, np.float32) / 2 for shape in shapes]

    def restart(self, values: Arrays) -> None:
        from master.nn import SGD, Dense, Sequential, Tanh

        settings = {"epochs": 1, "batch_size": self.batch, "shuffle": False, "warm_start": True}
        settings |= {"loss": "squared_error", "optimizer": SGD(self.rate)}
        self.net = Sequential([Dense(32), Tanh(), Dense(16)], **settings, cluster=self.cluster)
        self.net.build((16,))
        self.net.set_weights(dict(zip(self.names, values)))

    def step(self, t: int) -> None:
        self.net.fit(self.x, self.y)

    def after(self, values: Arrays, t: int) -> Arrays:
        for x, y in zip(np.split(self.x, 8), np.split(self.y, 8)):
            hidden = np.tanh(x @ values[0].T + values[1])
            error = 2 * (hidden @ values[2].T + values[3] - y) / y.size
            inner = error @ values[2] * (1 - hidden**2)
            gradients = inner.T @ x, inner.sum(0), error.T @ hidden, error.sum(0)
            values = [each - self.rate * gradient for each, gradient in zip(values, gradients)]
        return values

    def read(self, number: int) -> np.ndarray:
        return self.net.get_weights()[self.names[number]]


WORKLOADS = (
    *(Stencil, Stencil, RecordedStencil, Updates, Products, Convolutions),
    *(Training, NumpyUpdates, NumpyProducts),
)
