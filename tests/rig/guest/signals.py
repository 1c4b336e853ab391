#!/usr/bin/python3
"""Sends SIGTERM by every method that Linux has.

signals PID     to that process
signals         to a new child each time, which must die of it
"""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable
from signal import SIGTERM

F_SETOWN_EX, F_OWNER_PID, FIOSETOWN, TKILL = 15, 1, 0x8901, 200
libc = ctypes.CDLL(None)
target: int


def signal_when_readable(set_owner: Callable[[socket.socket], object]) -> None:
    receiver, sender = socket.socketpair()
    set_owner(receiver)
    fcntl.fcntl(receiver, fcntl.F_SETSIG, SIGTERM)
    fcntl.fcntl(receiver, fcntl.F_SETFL, os.O_ASYNC)
    sender.send(b"!")


methods: list[Callable[[], object]] = [
    lambda: os.kill(target, SIGTERM),
    lambda: os.killpg(target, SIGTERM),
    lambda: libc.syscall(TKILL, target, SIGTERM),
    lambda: libc.tgkill(target, target, SIGTERM),
    lambda: libc.sigqueue(target, SIGTERM, 0),
    lambda: signal.pidfd_send_signal(os.pidfd_open(target), SIGTERM),
    lambda: signal.pidfd_send_signal(os.open(f"/proc/{target}", os.O_RDONLY), SIGTERM),
    lambda: signal_when_readable(lambda receiver: fcntl.fcntl(receiver, fcntl.F_SETOWN, target)),
    lambda: signal_when_readable(
        lambda receiver: fcntl.ioctl(receiver, FIOSETOWN, struct.pack("i", target))
    ),
    lambda: signal_when_readable(
        lambda receiver: fcntl.fcntl(receiver, F_SETOWN_EX, struct.pack("ii", F_OWNER_PID, target))
    ),
]
for method in methods:
    child = None if sys.argv[1:] else subprocess.Popen(["sleep", "600"], process_group=0)
    target = child.pid if child else int(sys.argv[1])
    with contextlib.suppress(OSError):
        method()
    assert not child or child.wait(30) == -SIGTERM
print("tried", len(methods))
