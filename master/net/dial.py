"""Opens a session with a node. Everything here blocks, so it runs in a helper thread."""

from __future__ import annotations

import contextlib
import socket
import ssl
import threading
from collections.abc import Sequence
from concurrent.futures import Future, as_completed
from typing import Any, NamedTuple

from node import wire
from node.keys import ClusterKey

from ..errors import AuthError, ClusterError
from . import identity
from .addresses import Address
from .pipes import Pipe, SocketPipe

_CONNECT_SECONDS = 2  # TCP's own retries grow far apart, so dialling again finds a node sooner
_GREETING_SECONDS = 5


class VersionError(ClusterError):
    """The node speaks another protocol."""


class SessionSockets(NamedTuple):
    """The connections of a session that has just opened, and the node's description of itself."""

    address: str
    description: dict[str, Any]
    control: socket.socket
    pipe: Pipe


def dial(
    addresses: Sequence[Address], key: ClusterKey, instance: str | None = None
) -> SessionSockets:
    """Opens a session at the first of a node's addresses that answers.

    It tries them all at once, since a host advertises some that cannot be reached. A stale address
    may lead to another node, so `instance`, if known, must match.
    """
    targets = dict.fromkeys(
        (family, target)
        for address in addresses
        for family, _, _, _, target in socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    )
    attempts = {_start_connecting(*target, key): target for target in targets}
    errors: list[Exception] = []
    try:
        for attempt in as_completed(list(attempts)):
            target = attempts.pop(attempt)
            try:
                return _open_session(attempt.result(), target, key, instance)
            except (OSError, ClusterError) as error:
                errors.append(error)
    finally:
        for attempt in attempts:
            attempt.add_done_callback(_discard)
    raise max(errors, key=lambda error: isinstance(error, ClusterError))


def _discard(attempt: Future[ssl.SSLSocket]) -> None:
    if not attempt.exception():
        attempt.result().close()


def _start_connecting(family: int, target: Any, key: ClusterKey) -> Future[ssl.SSLSocket]:
    future: Future[ssl.SSLSocket] = Future()

    def connect() -> None:
        try:
            future.set_result(_connect(family, target, key))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=connect, name="clspan dial", daemon=True).start()
    return future


def _connect(family: int, target: Any, key: ClusterKey) -> ssl.SSLSocket:
    with socket.socket(family) as plain:
        plain.settimeout(_CONNECT_SECONDS)
        plain.connect(target)
        plain.settimeout(_GREETING_SECONDS)
        with contextlib.suppress(OSError):  # some systems name options that they refuse
            wire.tune(plain)
        try:
            return key.client.wrap_socket(plain)
        except ssl.SSLCertVerificationError:
            raise AuthError("it holds another cluster key") from None
        except ssl.SSLError as error:
            raise ConnectionError(f"it does not answer as a clspan node ({error.reason})") from None


def _greet(connection: socket.socket, **greeting: object) -> dict[str, Any]:
    """Exchanges greetings on a new connection, and checks the protocol's number."""
    wire.send_message(connection, {"protocol": wire.PROTOCOL, **greeting})
    reply: dict[str, Any] = wire.receive_message(connection)
    if reply["protocol"] != wire.PROTOCOL:
        is_newer = reply["protocol"] > wire.PROTOCOL  # then deploying would take the node back
        how = "upgrade it on this machine" if is_newer else "`clspan deploy HOST` upgrades the node"
        raise VersionError(
            f"it speaks protocol {reply['protocol']} and this master {wire.PROTOCOL}; "
            f"install the same release of clspan on both: {how}"
        )
    return reply


def _open_session(
    control: ssl.SSLSocket, target: tuple[int, Any], key: ClusterKey, instance: str | None
) -> SessionSockets:
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(control)
        description = _greet(control, instance=instance, master=identity.describe())
        if instance not in (None, description["instance"]):
            raise ConnectionError("another node answers at its address")
        description["cipher"] = (control.cipher() or [None])[0]
        up, down = (on_failure.enter_context(_connect(*target, key)) for _ in range(2))
        for stream in up, down:
            _greet(stream, session=description["session"])
            stream.settimeout(None)  # heartbeats judge the node, however slow the link
        on_failure.pop_all()
    return SessionSockets(str(Address(*target[1][:2])), description, control, SocketPipe(up, down))
