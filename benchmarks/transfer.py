"""Bulk upload and download, beside a bare TLS socket to another process."""

from __future__ import annotations

import multiprocessing
import socket

import numpy as np
from measure import medians, report, services

from master import Cluster
from node.keys import ClusterKey
from node.wire import receive_into

SIZES = 256 << 20, 50_000_017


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


def bulk() -> None:
    def measure(size: int) -> None:
        values = np.random.default_rng(0).integers(0, 256, size, np.uint8)
        array, landing = cluster.array(values), memoryview(bytearray(size))
        np.testing.assert_array_equal(array.get(), values)

        def bare_upload() -> None:
            bare.sendall(b"u" + size.to_bytes(8, "big"))
            bare.sendall(values.data)
            bare.recv(1)

        def bare_download() -> None:
            bare.sendall(b"d" + size.to_bytes(8, "big"))
            receive_into(bare, landing)

        for work, *contenders in [
            ("upload", lambda: cluster.array(values), bare_upload),
            ("download", array.get, bare_download),
        ]:
            ours, peer = medians(*contenders)
            rates = (f"{size / seconds / 1e6:.0f} MB/s" for seconds in (ours, peer))
            report(f"{work} of {size / 1e6:.0f} MB, beside bare TLS", *rates, peer / ours, ">= 0.7")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        multiprocessing.get_context("spawn").Process(target=serve_bare, args=[listener]).start()
        plain = socket.create_connection(listener.getsockname())
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with ClusterKey().client.wrap_socket(plain) as bare, services(1) as addresses:  # noqa: SIM117
            with Cluster(addresses) as cluster:
                for size in SIZES:
                    measure(size)
