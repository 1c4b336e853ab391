"""Commands that run in a session with no client attached."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from . import _native
from ._report import Report
from ._waiting import await_task, wait_for_task


class DetachedInfo(NamedTuple):
    """An entry of `Session.list_detached`."""

    id: int
    command_line: str
    age_seconds: float
    is_running: bool


class LogChunk(NamedTuple):
    """Part of a log, which has both streams in order.

    `dropped_bytes` precede `data` and are no longer kept. `is_complete` means that the command has exited and `data`
    reaches the end.
    """

    data: bytes
    dropped_bytes: int
    next_offset: int
    is_complete: bool


class _BaseDetachedCommand:
    def __init__(self, handle: _native.DetachedCommand) -> None:
        self._handle = handle
        self.id = handle.id


class DetachedCommand(_BaseDetachedCommand):
    """A detached command. Dropping the handle leaves it running."""

    def read_log(self, offset: int = 0) -> LogChunk:
        """Returns the log from `offset`, without waiting for more."""
        return LogChunk(*wait_for_task(self._handle.read_log(offset, False)))

    def follow_log(self, offset: int = 0) -> Iterator[LogChunk]:
        """Yields the log from `offset` as it grows, until the command exits."""
        while True:
            chunk = LogChunk(*wait_for_task(self._handle.read_log(offset, True)))
            yield chunk
            if chunk.is_complete:
                return
            offset = chunk.next_offset

    def wait(self) -> Report:
        """Waits for the command to exit."""
        return Report.from_json(wait_for_task(self._handle.wait()))

    def send_signal(self, signal_number: int) -> None:
        """Signals the command's process group."""
        wait_for_task(self._handle.send_signal(signal_number))

    def kill(self) -> None:
        """Kills the command and its descendants."""
        wait_for_task(self._handle.kill())


class AsyncDetachedCommand(_BaseDetachedCommand):
    """`DetachedCommand` for asyncio."""

    async def read_log(self, offset: int = 0) -> LogChunk:
        """See `DetachedCommand.read_log`."""
        return LogChunk(*await await_task(self._handle.read_log(offset, False)))

    async def follow_log(self, offset: int = 0) -> AsyncIterator[LogChunk]:
        """See `DetachedCommand.follow_log`."""
        while True:
            chunk = LogChunk(*await await_task(self._handle.read_log(offset, True)))
            yield chunk
            if chunk.is_complete:
                return
            offset = chunk.next_offset

    async def wait(self) -> Report:
        """See `DetachedCommand.wait`."""
        return Report.from_json(await await_task(self._handle.wait()))

    async def send_signal(self, signal_number: int) -> None:
        """See `DetachedCommand.send_signal`."""
        await await_task(self._handle.send_signal(signal_number))

    async def kill(self) -> None:
        """See `DetachedCommand.kill`."""
        await await_task(self._handle.kill())
