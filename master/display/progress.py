"""The bar that a long call shows on a terminal or in a notebook."""

from __future__ import annotations

import sys
import threading
import time
from typing import Any

_DELAY_SECONDS = 1.0
_BAR = "{desc}: {percentage:3.0f}%|{bar}| ELAPSED<{remaining}{postfix}"
_CLOCK = "{desc}: ELAPSED elapsed{postfix}"


class Progress:
    """A progress bar. It appears only after a second, and only on a terminal or in a notebook."""

    def __init__(self) -> None:
        self._start, self._share, self._note = 0.0, 1.0, ""
        self._started = time.monotonic()
        self._bar: Any = None

    def begin_part(self, start: float, share: float, note: str = "") -> None:
        """Says where the next job starts and how long it is, as fractions of the whole call."""
        self._start, self._share, self._note = start, share, note

    def show(self, label: str, fraction: float) -> None:
        """Draws the bar, given how much of the present job is done.

        While nothing is known to be done, it shows only the time so far.
        """
        elapsed = time.monotonic() - self._started
        if self._bar is None and not (elapsed >= _DELAY_SECONDS and _is_watched()):
            return
        from tqdm import tqdm

        done = min(self._start + self._share * fraction, 1)
        # tqdm's own clock would start only when the bar appears.
        form = (_BAR if done else _CLOCK).replace("ELAPSED", tqdm.format_interval(elapsed))
        if self._bar is not None:
            self._bar.desc, self._bar.bar_format = label, form
            self._bar.set_postfix_str(self._note, refresh=False)
            self._bar.update(done - self._bar.n)
        else:
            looks = {"desc": label, "postfix": self._note, "bar_format": form}
            # A notebook shows standard error in red, and keeps the red box when the bar has gone.
            file = sys.stdout if _is_notebook(sys.stdout) else sys.stderr
            self._bar = tqdm(total=1, initial=done, miniters=0, leave=False, file=file, **looks)

    def close(self) -> None:
        """Erases the bar. A later `show` draws it again, with the same clock."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _is_watched() -> bool:
    """Whether a person sees the output. Only the main thread counts, or bars would overlap."""
    if threading.current_thread() is not threading.main_thread() or not sys.stderr:
        return False
    return _is_notebook(sys.stderr) or sys.stderr.isatty()


def _is_notebook(stream: object) -> bool:
    return any(kind.__module__.startswith("ipykernel") for kind in type(stream).__mro__)
