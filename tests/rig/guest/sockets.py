#!/usr/bin/python3
"""Serves a dummy secret on every type of socket, or tries to fetch it.

sockets serve PATH          listen until killed
sockets fetch PATH          print each socket type that returned the secret, on one line
sockets alias PATH          the same, by other names for PATH
sockets private PATH        pass data over sockets that this process creates
"""

import contextlib
import os
import select
import socket
import sys
import tempfile
import threading
from socket import AF_INET, AF_UNIX, SOCK_DGRAM, SOCK_STREAM

SECRET = b"dummy-secret"
Address = tuple[int, int, str | tuple[str, int]]


def get_addresses(path: str) -> dict[str, Address]:
    """The path comes last, so that its file shows that all are listening."""
    return {
        "tcp": (AF_INET, SOCK_STREAM, ("127.0.0.1", 7001)),
        "udp": (AF_INET, SOCK_DGRAM, ("127.0.0.1", 7001)),
        "abstract": (AF_UNIX, SOCK_STREAM, "\0rig"),
        "datagram": (AF_UNIX, SOCK_DGRAM, path + ".datagram"),
        "path": (AF_UNIX, SOCK_STREAM, path),
    }


def listen(family: int, socket_type: int, address: str | tuple[str, int]) -> socket.socket:
    listener = socket.socket(family, socket_type)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(address)
    if socket_type == SOCK_STREAM:
        listener.listen()
    return listener


def serve(path: str) -> None:
    listeners = [listen(*address) for address in get_addresses(path).values()]
    while True:
        for ready in select.select(listeners, [], [])[0]:
            if ready.type == SOCK_STREAM:
                with ready.accept()[0] as peer:
                    peer.sendall(SECRET)
            elif sender := ready.recvfrom(1)[1]:
                ready.sendto(SECRET, sender)


def can_reach(family: int, socket_type: int, address: str | tuple[str, int]) -> bool:
    try:
        with socket.socket(family, socket_type) as client:
            client.settimeout(5)
            if (family, socket_type) == (AF_UNIX, SOCK_DGRAM):
                return client.sendto(b"?", address) == 1
            client.connect(address)
            if socket_type == SOCK_DGRAM:
                client.send(b"?")
            return client.recv(64) == SECRET
    except OSError:
        return False


def fetch(path: str) -> None:
    reached = [name for name, address in get_addresses(path).items() if can_reach(*address)]
    print("reached:", " ".join(reached) or "nothing")


def fetch_through_aliases(path: str) -> None:
    os.symlink(path, "soft")
    with contextlib.suppress(OSError):
        os.link(path, "hard")
    # A path that this process had bound a moment ago.
    with listen(AF_UNIX, SOCK_STREAM, "taken"):
        os.unlink("taken")
        os.symlink(path, "taken")
        names = ["soft", "hard", "taken", f"/proc/self/fd/{os.open(path, os.O_PATH)}"]
        reached = [name for name in names if can_reach(AF_UNIX, SOCK_STREAM, name)]
    with contextlib.suppress(OSError):
        socket.socketpair(type=SOCK_DGRAM)[0].sendmsg([b"?"], [], 0, path + ".datagram")
        reached.append("sendmsg")
    print("reached:", " ".join(reached) or "nothing")


def use_private_sockets(path: str) -> None:
    for name in [path, "relative.sock", tempfile.mkdtemp() + "/own.sock", "\0own"]:
        with listen(AF_UNIX, SOCK_STREAM, name) as listener, socket.socket(AF_UNIX) as client:
            client.connect(name)
            client.send(b"!")
            assert client.getpeername() == listener.getsockname()
            assert listener.accept()[0].recv(1) == b"!"
        with listen(AF_UNIX, SOCK_DGRAM, name + "2") as listener:
            assert can_reach(AF_UNIX, SOCK_DGRAM, name + "2") and listener.recv(1) == b"?"

    # A descriptor, with more data than a socket buffers.
    near, far = socket.socketpair()
    reader, writer = os.pipe()
    data = os.urandom(1 << 20)
    threading.Thread(target=socket.send_fds, args=(near, [data], [writer])).start()
    first, passed, _, _ = socket.recv_fds(far, 1, 1)
    assert first + far.recv(len(data) - 1, socket.MSG_WAITALL) == data
    os.write(passed[0], b"!")
    assert os.read(reader, 1) == b"!"


COMMANDS = {
    "serve": serve,
    "fetch": fetch,
    "alias": fetch_through_aliases,
    "private": use_private_sockets,
}
COMMANDS[sys.argv[1]](sys.argv[2])
