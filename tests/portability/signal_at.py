"""Sends this process signals at one moment of its life, and at every line after it.

As sitecustomize.py, it acts in the process whose command line has the word in SIGNAL_PROCESS.
SIGNAL_AT is "call NAME" or "return NAME", for the first function of that name.
"""

import os
import sys


def watch(frame, event, _):
    if f"{event} {frame.f_code.co_name}" == os.environ["SIGNAL_AT"]:
        with open(os.environ["SIGNAL_NOTE"], "w") as note:
            note.write(str(os.getpid()))
        sys.setprofile(None)
        sys.settrace(send)
        send()


def send(*_):
    os.kill(os.getpid(), int(os.environ["SIGNAL"]))
    return send


if os.environ["SIGNAL_PROCESS"] in " ".join(sys.argv).split(os.sep)[-1].split():
    sys.setprofile(watch)
