"""Makes TLS 1.3 contexts, with the cipher that suits this machine's processor."""

from __future__ import annotations

import _ssl
import ctypes
import functools
import re
import ssl
import sys
from pathlib import Path

CHACHA20 = "TLS_CHACHA20_POLY1305_SHA256"
_CPU_INFO = Path("/proc/cpuinfo")
# A server with this option takes ChaCha20 if the client lists it first. `ssl` has no name for it.
_OP_PRIORITIZE_CHACHA = 1 << 21


class NoTlsError(ValueError):
    """This Python cannot speak TLS 1.3."""


def new_context(side: ssl._SSLMethod) -> ssl.SSLContext:
    """A connection between two such contexts uses ChaCha20 if either machine lacks AES."""
    try:
        if not ssl.HAS_TLSv1_3:
            raise ValueError
        context = ssl.SSLContext(side)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
    except (ValueError, NotImplementedError):
        raise NoTlsError(
            f"this Python ({sys.executable}) has no TLS 1.3, which clspan needs between machines: "
            f"it was built with {ssl.OPENSSL_VERSION}. Use a Python with OpenSSL 1.1.1 or later, "
            "such as one from python.org, Homebrew or conda-forge."
        ) from None
    except ssl.SSLError as error:
        raise _turned_off(f"cannot be used ({error})") from None
    is_capped = 0 < context.maximum_version < ssl.TLSVersion.TLSv1_3
    if is_capped or context.options & ssl.OP_NO_TLSv1_3 or not _suites(context):
        raise _turned_off("turns it off")
    context.options |= _OP_PRIORITIZE_CHACHA
    if not has_aes():
        # Only the order changes, so a suite that the system's configuration forbids stays out.
        _set_suites(context, sorted(_suites(context), key=lambda suite: suite != CHACHA20))
    return context


def check() -> None:
    """Raises NoTlsError unless `new_context` works."""
    new_context(ssl.PROTOCOL_TLS_CLIENT)


def slow_cipher_warning() -> str | None:
    """What to tell the user if this machine lacks AES, and cannot ask for ChaCha20 either."""
    if has_aes() or _suites(new_context(ssl.PROTOCOL_TLS_CLIENT))[0] == CHACHA20:
        return None
    return (
        "this processor has no AES instructions, and ChaCha20 could not be put first, so transfers "
        f"will be slow. Put {CHACHA20} first in `Ciphersuites` in OpenSSL's configuration"
    )


@functools.cache
def has_aes() -> bool:
    """Whether the processor has AES instructions. True where the system does not say."""
    try:
        text = _CPU_INFO.read_text(errors="replace")
    except OSError:
        return True
    features = re.search(r"^(?:Features|flags)\s*:(.*)", text, re.MULTILINE)  # ARM's and x86's
    return not features or "aes" in features[1].split()


def _turned_off(how: str) -> NoTlsError:
    return NoTlsError(
        f"clspan needs TLS 1.3 between machines, and OpenSSL's configuration here {how}. "
        "Correct the file that OPENSSL_CONF names, or else the system's openssl.cnf."
    )


def _suites(context: ssl.SSLContext) -> list[str]:
    """TLS 1.3's, the preferred one first."""
    return [each["name"] for each in context.get_ciphers() if each["protocol"] == "TLSv1.3"]


def _set_suites(context: ssl.SSLContext, suites: list[str]) -> None:
    """Calls OpenSSL itself, since `set_ciphers` leaves TLS 1.3 alone. Does nothing if it cannot.

    An OPENSSL_CONF file could do the same, but it would replace the system's, and it is read once
    for the whole process: too early for a master, which is a library in someone else's program.
    """
    if sys.implementation.name != "cpython":
        return
    try:
        # Symbols are also looked up in the libraries that the module links with.
        library = ctypes.CDLL(getattr(_ssl, "__file__", None))
        version, set_suites = library.OpenSSL_version_num, library.SSL_CTX_set_ciphersuites
    except (OSError, AttributeError):  # a Python that has OpenSSL built in may hide it
        return
    version.restype = ctypes.c_ulong
    if version() == ssl.OPENSSL_VERSION_NUMBER:  # otherwise it is another library's OpenSSL
        # In CPython, the SSL_CTX pointer is the first field after the object's header.
        handle = ctypes.c_void_p.from_address(id(context) + object.__basicsize__)
        set_suites(handle, ":".join(suites).encode())
