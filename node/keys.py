"""The cluster key: one PEM file that every member presents and trusts."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import os
import re
import ssl
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from . import tls

SYSTEM_KEY = Path("/etc/clspan/cluster.pem")
_USER_KEY = Path(".config/clspan/cluster.pem")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)
_TOO_WEAK = ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL", "CA_MD_TOO_WEAK")  # OpenSSL's reasons


class KeyFileError(ValueError):
    """The key cannot be made, read or used."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(problem, fix)
        self.problem, self.fix = problem, fix

    def __str__(self) -> str:
        return f"{self.problem}. {self.fix}." if self.fix else self.problem


class ClusterKey:
    """Loads the key, making it first if there is none."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        # First, so that no key is made or blamed where none could be used.
        self.client = tls.new_context(ssl.PROTOCOL_TLS_CLIENT)
        self.server = tls.new_context(ssl.PROTOCOL_TLS_SERVER)
        self.path = key_path(path)
        self.is_new = _make_if_missing(self.path)
        try:
            self._load()
        except (OSError, ValueError) as error:
            raise _explain(self.path, error) from None
        self.server.num_tickets = 0

    @classmethod
    def from_pem(cls, pem: str) -> ClusterKey:
        """`ssl` reads keys only from files, so it is in a private one for a moment."""
        with tempfile.TemporaryDirectory(prefix="clspan-") as folder:
            (path := Path(folder, "one-off.pem")).write_text(pem)
            return cls(path)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._certificate).hexdigest()[:16]

    @property
    def copy_advice(self) -> str:
        return (
            "Every machine of the cluster needs this same file. To copy it to HOST:\n"
            f"  ssh HOST mkdir -p {_USER_KEY.parent.as_posix()}\n"
            f'  scp -p "{self.path}" HOST:{_USER_KEY.as_posix()}\n'
            f"then restart the service there. The systemd unit reads {SYSTEM_KEY.as_posix()}."
        )

    def _load(self) -> None:
        certificate = _CERTIFICATE.search(self.path.read_bytes())
        if not certificate:
            raise ValueError("it holds no certificate")
        self._certificate = ssl.PEM_cert_to_DER_cert(certificate[0].decode("ascii"))
        for context in self.client, self.server:
            context.check_hostname = False  # membership is the key, not a name
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_cert_chain(self.path, password=_refuse_password)
            context.load_verify_locations(cadata=self._certificate)


def _refuse_password() -> NoReturn:
    raise KeyFileError("it is protected by a password", "Name a key without one in CLSPAN_KEY")


def _explain(path: Path, error: OSError | ValueError) -> KeyFileError:
    """Calls the file damaged only if it was read, and its contents are at fault."""
    if isinstance(error, OSError) and not isinstance(error, ssl.SSLError):
        fix = ""
        if os.path.isdir(path):
            fix = "Name the key file in CLSPAN_KEY, not its folder"
        elif isinstance(error, (PermissionError, FileNotFoundError)):
            fix = "Make it readable by this user, or name another file in CLSPAN_KEY"
        return KeyFileError(f"cannot read the cluster key {path}: {error.strerror or error}", fix)
    problem, fix = str(error), "Copy the whole file again from a machine of the cluster"
    if isinstance(error, KeyFileError):
        problem, fix = error.problem, error.fix
    elif getattr(error, "reason", None) in _TOO_WEAK:
        problem = "OpenSSL's security level on this machine is too high for it"
        fix = "Lower SECLEVEL in OpenSSL's configuration; clspan's own keys pass level 3"
    return KeyFileError(f"cannot use {path} as the cluster key: {problem}", fix)


def _make_if_missing(path: Path) -> bool:
    """Returns whether it made the key."""
    try:
        if path.exists():
            return False
        pem = generate_pem()
        with _as_invoking_user(path):
            return _create(path, pem)
    except OSError as error:
        raise KeyFileError(
            f"cannot find or make the cluster key {path}: {error.strerror}",
            "Copy the key there, readable by this user, or name another file in CLSPAN_KEY",
        ) from None
    except ImportError as error:
        raise KeyFileError(
            f"cannot make the cluster key {path}: {str(error).rstrip('.')}",
            "Install the package `cryptography`, or copy the key from a machine of the cluster",
        ) from None


def key_path(path: str | os.PathLike[str] | None = None) -> Path:
    """Where the key is, or would be made."""
    chosen = path or os.environ.get("CLSPAN_KEY")
    try:
        return Path(chosen).expanduser() if chosen else _default_path()
    except (RuntimeError, KeyError):
        raise KeyFileError(
            "cannot find the home folder that holds the cluster key",
            "Give the key file's whole path in CLSPAN_KEY",
        ) from None


def _sudo_user() -> tuple[int, int, Path] | None:
    if "SUDO_UID" not in os.environ or not hasattr(os, "geteuid") or os.geteuid() != 0:
        return None
    import pwd

    try:
        user = pwd.getpwuid(int(os.environ["SUDO_UID"]))
    except (KeyError, ValueError):  # inherited by a container that has other users
        return None
    return user.pw_uid, user.pw_gid, Path(user.pw_dir)


def _default_path() -> Path:
    user = _sudo_user()
    own = (user[2] if user else Path.home()) / _USER_KEY
    return SYSTEM_KEY if not os.path.exists(own) and os.path.exists(SYSTEM_KEY) else own


@contextlib.contextmanager
def _as_invoking_user(path: Path) -> Iterator[None]:
    """Under sudo, a key made among the user's own files must be one that the user can read."""
    user = _sudo_user()
    if not user or next(p for p in path.absolute().parents if p.exists()).stat().st_uid != user[0]:
        yield
        return
    group = os.getegid()
    os.setegid(user[1])
    os.seteuid(user[0])
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(group)


def _create(path: Path, pem: bytes) -> bool:
    """Returns False if another process made the key first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)  # mode 600
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(pem)
            file.flush()
            os.fsync(descriptor)
        # Neither replaces the winner's key, as a rename on Unix would. FAT has no links.
        (os.rename if os.name == "nt" else os.link)(draft, path)
    except FileExistsError:
        return False
    finally:
        Path(draft).unlink(missing_ok=True)
    return True


def generate_pem() -> bytes:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "clspan cluster")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # A Pi has no battery clock, so the certificate must hold at any date.
        .not_valid_before(datetime.datetime(1970, 1, 1))
        .not_valid_after(datetime.datetime(9999, 12, 31, 23, 59, 59))
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret + certificate.public_bytes(pem)
