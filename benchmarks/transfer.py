"""Bulk upload and download, beside a bare TLS socket to another process."""

from __future__ import annotations

import functools
import multiprocessing
import socket

import numpy as np
from comparison import comparison
from contender import RESOURCES, Configurations, Work, only, tls_cluster
from measure import IS_TINY

from node.keys import ClusterKey
from node.wire import receive_into

SIZES = (1 << 20,) if IS_TINY else (256 << 20, 50_000_017)


def serve_bare(listener: socket.socket) -> None:
    with ClusterKey().server.wrap_socket(listener.accept()[0], server_side=True) as connection:
        memory = memoryview(bytearray(max(SIZES)))
        while request := connection.recv(9):
            view = memory[: int.from_bytes(request[1:], "big")]
            if request[:1] == b"u":
                receive_into(connection, view)
                connection.sendall(b".")
            else:
                connection.sendall(view)


@functools.cache
def bare_socket() -> socket.socket:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        multiprocessing.get_context("spawn").Process(target=serve_bare, args=[listener]).start()
        plain = socket.create_connection(listener.getsockname())
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return RESOURCES.enter_context(ClusterKey().client.wrap_socket(plain))


def over_a_socket(direction: str, values: np.ndarray) -> Configurations:
    def upload() -> None:
        bare.sendall(b"u" + values.size.to_bytes(8, "big"))
        bare.sendall(values.data)
        bare.recv(1)

    def download() -> np.ndarray:
        bare.sendall(b"d" + values.size.to_bytes(8, "big"))
        receive_into(bare, landing.data)
        return landing

    bare, landing = bare_socket(), np.empty_like(values)
    if direction == "upload":
        return only(Work(upload, lambda _: download()))
    upload()
    return only(Work(download))


def in_clspan(direction: str, values: np.ndarray) -> Configurations:
    upload = functools.partial(tls_cluster().array, values)
    return only(Work(upload, np.asarray) if direction == "upload" else Work(upload().get))


def bulk() -> None:
    def measure(direction: str, size: int) -> None:
        values = np.random.default_rng(0).integers(0, 256, size, np.uint8)
        outcome = sides.measure(in_clspan, over_a_socket, direction, values)
        assert all(np.array_equal(result, values) for result in outcome.results)
        name = f"{direction}, {size / 1e6:.0f} MB"
        outcome.show(name, lambda seconds: f"{size / seconds / 1e6:.0f} MB/s", ">= 0.7")

    with comparison(threads=[1]) as sides:
        for size in SIZES:
            measure("upload", size)
            measure("download", size)
