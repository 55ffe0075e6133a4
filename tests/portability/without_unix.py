"""Runs Python without what Windows lacks: `python without_unix.py (-m MODULE | SCRIPT) ...`.

The names are those that CPython 3.11 has on Linux and not on Windows. Child processes keep them.
"""

import contextlib
import fnmatch
import functools
import importlib
import os
import runpy
import selectors
import socket
import sys
import tempfile
import time

MODULES = "fcntl grp pwd pty readline resource syslog termios tty"
NAMES = {
    "os": """CLD_* MFD_* O_ACCMODE O_ASYNC O_CLOEXEC O_DIRECT* O_*SYNC O_NDELAY O_NOATIME O_NOCTTY
        O_NOFOLLOW O_NONBLOCK O_PATH O_TMPFILE POSIX_* PRIO_* P_ALL P_PGID P_PID* RTLD_* W[A-Z]*
        *chown chroot confstr* copy_file_range environb eventfd* fchdir fchmod fdatasync fork*
        *statvfs fwalk [gs]et_blocking [gs]et*[ug]id [gs]etgroup* getloadavg [gs]etpgrp
        [gs]etpriority getrandom [gs]etsid *xattr killpg lockf memfd_create mkfifo mknod nice
        openpty *pathconf* pidfd_open pipe2 posix_* pread* pwrite* readv register_at_fork sched_*
        sendfile splice sync sysconf* ttyname uname wait wait3 wait4 waitid writev""",
    "signal": """ITIMER_* SIGALRM SIGBUS SIGCHLD SIGCONT SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP
        SIGTSTP SIGUSR? SIGWINCH SIGX* SIG_*BLOCK SIG_SETMASK alarm [gs]etitimer pause pidfd_*
        pthread_* siginterrupt sig*wait*""",
    "socket": """AF_NETLINK AF_PACKET AF_UNIX CMSG_* MSG_DONTWAIT MSG_MORE MSG_NOSIGNAL SCM_*
        SOCK_CLOEXEC SOCK_NONBLOCK SO_BINDTODEVICE SO_PEERCRED SO_REUSEPORT TCP_CORK TCP_INFO
        TCP_KEEP* TCP_NOTSENT_LOWAT TCP_QUICKACK TCP_USER_TIMEOUT recv_fds send_fds""",
    "select": "EPOLL* PIPE_BUF POLL* epoll poll",
    "selectors": "EpollSelector PollSelector",
    "mmap": "MADV_* MAP_* PROT_*",
    "time": "CLOCK_* clock_* pthread_* tzset",
}
# These choose their way by `sys.platform`, and have one for Windows.
PORTABLE = """asyncio ctypes.util ifaddr multiprocessing.connection numpy pathlib platform shutil
    platformdirs subprocess uuid"""
TICK_SECONDS = 1 / 64  # of the monotonic clock, before Python 3.13


def strip():
    for name in PORTABLE.split():
        importlib.import_module(name)
    if os.environ.get("NEEDS_SKLEARN"):  # likewise, but slow to import
        importlib.import_module("sklearn.neural_network")
    socket.socketpair = functools.partial(socket.socketpair, socket.AF_UNIX)
    tempfile.TemporaryFile = tempfile.NamedTemporaryFile
    selectors.DefaultSelector = selectors.SelectSelector
    for name, patterns in NAMES.items():
        module = importlib.import_module(name)
        for pattern in patterns.split():
            for attribute in fnmatch.filter(dir(module), pattern):
                with contextlib.suppress(AttributeError):
                    delattr(module, attribute)
    sys.modules.update(dict.fromkeys(MODULES.split()))
    socket.socket.sendmsg = socket.socket.recvmsg = None
    exact = time.monotonic
    time.monotonic = lambda: exact() // TICK_SECONDS * TICK_SECONDS
    sys.stdout.reconfigure(encoding="cp1252")  # as when it is not a console


if __name__ == "__main__":
    strip()
    del sys.argv[0]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(sys.argv[0])
        runpy.run_path(sys.argv[0], run_name="__main__")
