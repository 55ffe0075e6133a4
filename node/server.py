"""Accepts connections, and serves those that prove they hold the cluster key."""

from __future__ import annotations

import logging
import selectors
import socket
import ssl
import threading
import time

from . import network, wire
from .activity import describe_master
from .keys import ClusterKey
from .session import Host, Session

log = logging.getLogger("clspan")

_HANDSHAKE_SECONDS = 10
_MAX_HANDSHAKES = 128  # beyond this the oldest is dropped, so strangers cannot fill the node


class Server:
    """Handshakes all run in one thread, without blocking; a peer gets a thread only after it."""

    def __init__(
        self, host: Host, key: ClusterKey, listeners: list[socket.socket], wakeup: socket.socket
    ) -> None:
        self._host = host
        self._key = key
        self._listeners = listeners
        self._selector = selectors.DefaultSelector()
        self._handshakes: dict[ssl.SSLSocket, tuple[str, float]] = {}  # peer, deadline
        self._sessions: dict[str, tuple[Session, threading.Thread]] = {}
        self.has_served = False
        self._last_complaint = -float("inf")
        self._selector.register(wakeup, selectors.EVENT_READ, bool)  # it only ends a wait
        for listener in listeners:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ, self._accept)

    @property
    def is_deserted(self) -> bool:
        """Every master that came has left, and its workers have ended."""
        return self.has_served and not self._sessions

    def poll(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            key.data(key.fileobj)
        for connection, (_, deadline) in list(self._handshakes.items()):
            if deadline < time.monotonic() or len(self._handshakes) > _MAX_HANDSHAKES:
                self._end_handshake(connection)
                connection.close()

    def close(self) -> None:
        for connection in [*self._listeners, *self._handshakes]:
            connection.close()
        sessions = list(self._sessions.values())
        for session, _ in sessions:
            session.interrupt()
        for _, thread in sessions:
            thread.join(5)

    def _accept(self, listener: socket.socket) -> None:
        try:
            plain, address = listener.accept()
            with plain:
                wire.tune(plain)
                plain.setblocking(False)
                connection = self._key.server.wrap_socket(
                    plain, server_side=True, do_handshake_on_connect=False
                )
        except OSError:  # it has hung up already
            return
        peer = address[0].removeprefix("::ffff:")  # IPv4, as a dual-stack socket shows it
        self._handshakes[connection] = peer, time.monotonic() + _HANDSHAKE_SECONDS
        self._selector.register(connection, selectors.EVENT_READ, self._advance)

    def _advance(self, connection: ssl.SSLSocket) -> None:
        try:
            connection.do_handshake()
        except ssl.SSLWantReadError:
            self._selector.modify(connection, selectors.EVENT_READ, self._advance)
        except ssl.SSLWantWriteError:
            self._selector.modify(connection, selectors.EVENT_WRITE, self._advance)
        except OSError as error:
            peer = self._end_handshake(connection)
            connection.close()
            if time.monotonic() - self._last_complaint > 5:  # strangers must not fill the log
                self._last_complaint = time.monotonic()
                if _is_hang_up(error):  # as a master does when this machine is slow to answer
                    log.warning("%s hung up during the handshake", peer)
                else:
                    log.warning("refused %s, which did not show the cluster key (%s)", peer, error)
        else:
            peer = self._end_handshake(connection)
            threading.Thread(target=self._serve, args=(connection, peer), daemon=True).start()

    def _end_handshake(self, connection: ssl.SSLSocket) -> str:
        self._selector.unregister(connection)
        return self._handshakes.pop(connection)[0]

    def _serve(self, connection: ssl.SSLSocket, peer: str) -> None:
        is_handed_over = False
        try:
            connection.settimeout(_HANDSHAKE_SECONDS)
            greeting = wire.receive_message(connection)
            connection.settimeout(None)
            if greeting["protocol"] != wire.PROTOCOL:
                wire.send_message(connection, {"protocol": wire.PROTOCOL})
                raise wire.ProtocolError(
                    f"it speaks protocol {greeting['protocol']!r} and this node {wire.PROTOCOL}"
                )
            if greeting.get("instance") not in (None, self._host.instance):
                # The master follows a stale zeroconf record, and will for a long time.
                reply = {"protocol": wire.PROTOCOL, "instance": self._host.instance}
                wire.send_message(connection, reply)
            elif "route" in greeting:
                session, _ = self._sessions[greeting["session"]]
                session.peers.adopt(int(greeting["route"]), connection)
                is_handed_over = True
            elif "session" in greeting:
                session, _ = self._sessions[greeting["session"]]
                wire.send_message(connection, {"protocol": wire.PROTOCOL})
                session.serve_data(connection)
            else:
                self._serve_master(connection, peer, greeting.get("master"))
        except wire.ProtocolError as error:
            log.warning("dropped %s: %.200s", peer, error)
        except (ConnectionError, ssl.SSLError, socket.timeout, EOFError):
            pass  # it left
        except Exception as error:
            log.warning("dropped %s: %.200r", peer, error)
        finally:
            if not is_handed_over:
                connection.close()

    def _serve_master(self, connection: ssl.SSLSocket, peer: str, identity: object) -> None:
        session = Session(self._host, connection, self._key.client)
        self._host.activity.join(session.token, describe_master(identity, peer), session.uses)
        self._sessions[session.token] = session, threading.current_thread()
        self.has_served = True
        log.info("master %s connected", peer)
        try:
            place = {"addresses": network.own_addresses(), "port": connection.getsockname()[1]}
            wire.send_message(connection, {**session.description(), **place})
            session.serve()
        finally:
            self._host.activity.leave(session.token)
            session.close()
            del self._sessions[session.token]
            log.info("master %s left", peer)


def _is_hang_up(error: OSError) -> bool:
    """Whether the peer left without objecting. One with another key sends a TLS alert."""
    is_eof = getattr(error, "reason", None) == "UNEXPECTED_EOF_WHILE_READING"  # from OpenSSL 3
    return is_eof or isinstance(error, (ssl.SSLEOFError, ConnectionError))
