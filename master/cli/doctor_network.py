"""The doctor's checks of what this machine needs to talk to others: TLS, the key and ports."""

from __future__ import annotations

import errno
import os
import shlex
import ssl
import stat
from collections.abc import Iterator

from node import network, tls
from node.keys import ClusterKey, KeyFileError, key_path

from ..errors import ClusterError
from ..net.addresses import Address
from ..net.dial import dial
from .doctor_findings import FAILED, OK, WARNING, Finding
from .scan import random_key, unusable_node

KEY_FIX = "check that this user can reach and read the key file, or name another in CLSPAN_KEY"
INTERFACES_FIX = "set CLSPAN_INTERFACES to this machine's own addresses, or unset it"


def encryption() -> Finding:
    try:
        warning = tls.slow_cipher_warning()
        tls.check()
    except tls.NoTlsError as error:
        return _finding("tls", FAILED, str(error))
    if warning:
        return _finding("tls", WARNING, warning)
    choice = "" if tls.has_aes() else "; ChaCha20 first, since this processor has no AES"
    return Finding("tls", OK, f"TLS 1.3 from {ssl.OPENSSL_VERSION}{choice}")


def _finding(check: str, status: str, message: str) -> Finding:
    """Makes a finding from a message whose last sentence is the fix."""
    problem, _, fix = message.rpartition(". ")
    return Finding(check, status, problem, _as_fix(fix))


def _as_fix(sentence: str) -> str:
    return sentence[:1].lower() + sentence[1:].removesuffix(".")


def key_file(keys: list[ClusterKey]) -> Iterator[Finding]:
    """Checks the key file, and adds the key to `keys` if it can be used."""
    path = key_path()
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        folder = next(each for each in path.absolute().parents if each.exists())
        if os.access(folder, os.W_OK | os.X_OK):
            yield Finding("key", OK, f"there is none yet; first use makes {path}")
        else:
            fix = "copy the cluster's key there, or name another file in CLSPAN_KEY"
            yield Finding("key", FAILED, f"{path} does not exist, and cannot be made", fix)
        return
    if not stat.S_ISREG(mode):
        yield Finding("key", FAILED, f"{path} is not a file", "name the key file in CLSPAN_KEY")
        return
    try:
        keys.append(ClusterKey(path))
    except KeyFileError as error:
        yield Finding("key", FAILED, error.problem, _as_fix(error.fix) or KEY_FIX)
        return
    # A group may read it: that is how the systemd unit's user does.
    if os.name == "posix" and mode & (stat.S_IWGRP | stat.S_IROTH | stat.S_IWOTH):
        detail = f"{path} has mode {stat.S_IMODE(mode):03o}, so other users can read or change it"
        yield Finding("key", FAILED, detail, f"chmod g-w,o-rwx {shlex.quote(str(path))}")
    else:
        yield Finding("key", OK, f"{path}, fingerprint {keys[0].fingerprint}")


def interfaces() -> Iterator[Finding]:
    allowed = network.allowed_addresses()
    for address in allowed:
        try:
            network.listen([address], 0)[0].close()
        except OSError:
            raise ValueError(f"{address}, in CLSPAN_INTERFACES, is not this machine's") from None
    detail = ", ".join(network.own_addresses())
    yield Finding("interfaces", OK, detail + (" (from CLSPAN_INTERFACES)" if allowed else ""))


def multicast() -> Iterator[Finding]:
    try:
        network.open_zeroconf().close()
    except (OSError, RuntimeError) as error:
        detail = f"cannot share UDP port 5353 ({error}), so a node here cannot announce itself"
        fix = "stop the program that keeps the port to itself, or list the nodes in CLSPAN_NODES"
        yield Finding("discovery", WARNING, detail, fix)


def port(number: int, key: ClusterKey | None, instances: list[str]) -> Iterator[Finding]:
    """Checks that the port is free or held by a node of ours, which it adds to `instances`."""
    another = "give the node another with --port"
    for address in network.allowed_addresses() or [""]:
        try:
            network.listen([address] if address else [], number)[0].close()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                reason = os.strerror(error.errno or 0)
                yield Finding("port", FAILED, f"cannot listen on {number}: {reason}", another)
            else:
                yield _holder(Address(address or "127.0.0.1", number), key, instances)
            return
    yield Finding("port", OK, f"{number} is free: no node runs there, and one could")


def _holder(address: Address, key: ClusterKey | None, instances: list[str]) -> Finding:
    """Finds out what is listening at a port that is taken."""
    number = address.port
    try:
        session = dial([address], key or random_key())
    except ClusterError as error:
        problem = unusable_node("", error, bool(key)).problem
        fix = "if it is a node, it and this user need the same key file and release of clspan"
        return Finding("port", FAILED, f"a service has {number}, but {problem}", fix)
    except (OSError, ValueError):
        detail = f"{number} is taken by a program that does not answer as a clspan node"
        ss = f"sudo ss -ltnp sport = :{number}"
        fix = f"`{ss}` names it; stop it, or give the node another --port"
        return Finding("port", FAILED, detail, fix)
    session.control.close()
    session.pipe.close()
    instances.append(session.description["instance"])
    return Finding("port", OK, f"{number} is served by the node {session.description['name']}")
