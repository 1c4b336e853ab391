"""Waits for the extension module's descriptors.

Python does the waiting, so the GIL is free, signal handlers run, and asyncio can cancel it.
"""

from __future__ import annotations

import asyncio
import select
from typing import TypeVar

from . import _native

_T = TypeVar("_T")

# poll() takes milliseconds in a C int.
_MAX_POLL_SECONDS = 86400.0


def wait_until_readable(fd: int, timeout: float | None = None) -> None:
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    poller.poll(None if timeout is None else min(timeout, _MAX_POLL_SECONDS) * 1000)


async def wait_until_readable_async(fd: int, timeout: float | None = None) -> None:
    loop = asyncio.get_running_loop()
    future: asyncio.Future[None] = loop.create_future()

    def resolve_future() -> None:
        if not future.done():
            future.set_result(None)

    loop.add_reader(fd, resolve_future)
    timer = None if timeout is None else loop.call_later(timeout, resolve_future)
    try:
        await future
    finally:
        loop.remove_reader(fd)
        if timer is not None:
            timer.cancel()


def wait_for_task(task: _native.Task[_T]) -> _T:
    try:
        wait_until_readable(task.fd)
        return task.take_result()
    finally:
        task.close()


async def await_task(task: _native.Task[_T]) -> _T:
    try:
        await wait_until_readable_async(task.fd)
        return task.take_result()
    finally:
        task.close()
