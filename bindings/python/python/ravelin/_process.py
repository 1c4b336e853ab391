"""A running command."""

from __future__ import annotations

import asyncio
import codecs
import inspect
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from . import _native
from ._command import Data, encode_data
from ._errors import LostError
from ._report import Result
from ._waiting import await_task, wait_for_task, wait_until_readable, wait_until_readable_async

if TYPE_CHECKING:
    from typing_extensions import Self

OutputCallback: TypeAlias = Callable[[str], object]
"""Receives output as it arrives. With asyncio it may be a coroutine function."""


class Chunk(NamedTuple):
    """Output from a command. A terminal's output is `stdout`."""

    stream: Literal["stdout", "stderr"]
    data: bytes


class _TextDispatcher:
    """Passes chunks to callbacks as text, keeping a character whole when two chunks split it."""

    def __init__(self, on_stdout: OutputCallback | None, on_stderr: OutputCallback | None) -> None:
        self._handlers = {
            stream: (callback, codecs.getincrementaldecoder("utf-8")("replace"))
            for stream, callback in (("stdout", on_stdout), ("stderr", on_stderr))
            if callback is not None
        }

    def dispatch(self, stream: str, data: bytes) -> object:
        """Returns the callback's result. Empty `data` marks the end of `stream`."""
        if stream not in self._handlers:
            return None
        callback, decoder = self._handlers[stream]
        text = decoder.decode(data, final=not data)
        return callback(text) if text else None


class _BaseProcess:
    def __init__(self, handle: _native.Process) -> None:
        self._handle = handle
        self._output_lock = threading.Lock()
        self._output: tuple[_native._Output, bool] | None = None

    def send_stdin(self, data: Data) -> None:
        """Sends `data` without blocking. What does not fit in the pipe is sent during iteration or `wait`."""
        self._handle.write_input(encode_data(data))

    def close_stdin(self) -> None:
        """Sends EOF after the data so far. On a terminal that is ^D."""
        self._handle.close_input()

    def send_signal(self, signal_number: int) -> None:
        """Signals the command's process group. Does nothing after the command has exited."""
        self._handle.send_signal(signal_number)

    def kill(self) -> None:
        """Kills the command and its descendants."""
        self.send_signal(signal.SIGKILL)

    def resize(self, rows: int, columns: int) -> None:
        """Changes the size of the command's terminal."""
        self._handle.resize(rows, columns)

    def _get_output(self) -> tuple[_native._Output, bool]:
        with self._output_lock:
            if self._output is None:
                self._output = self._handle.take_output()
            return self._output


class Process(_BaseProcess):
    """A running command. Iterate over it for its output, which is read only then and in `wait`.

    Leaving its `with` block, or dropping it, kills the command and its descendants.
    """

    def __iter__(self) -> Iterator[Chunk]:
        handle = self._handle
        while True:
            event = handle.poll(True)
            if event is None:
                wait_until_readable(handle.fd, handle.get_poll_timeout())
            elif (stream := event[0]) == "exited":
                return
            else:
                yield Chunk(stream, event[1])

    def wait(self, *, on_stdout: OutputCallback | None = None, on_stderr: OutputCallback | None = None) -> Result:
        """Waits for the command to exit. The result includes the output that iteration has returned."""
        dispatcher = _TextDispatcher(on_stdout, on_stderr)
        for chunk in self:
            dispatcher.dispatch(*chunk)
        for stream in ("stdout", "stderr"):
            dispatcher.dispatch(stream, b"")
        fields, may_have_notes = self._get_output()
        return Result(*fields, tuple(wait_for_task(self._handle.list_notes())) if may_have_notes else ())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._output is None:
            with suppress(LostError):
                self.kill()
                for _ in self:
                    pass


class AsyncProcess(_BaseProcess):
    """`Process` for asyncio. Cancelling `wait` or an iteration loses no output, and leaves the command running."""

    def __init__(self, handle: _native.Process) -> None:
        super().__init__(handle)
        # An event loop keeps one reader for each descriptor.
        self._reader_lock = asyncio.Lock()

    def __aiter__(self) -> AsyncIterator[Chunk]:
        return self

    async def __anext__(self) -> Chunk:
        handle = self._handle
        # Continuous output must not starve the other tasks.
        await asyncio.sleep(0)
        async with self._reader_lock:
            while (event := handle.poll(False)) is None:
                await wait_until_readable_async(handle.fd, handle.get_poll_timeout())
        if (stream := event[0]) == "exited":
            raise StopAsyncIteration
        return Chunk(stream, event[1])

    async def wait(self, *, on_stdout: OutputCallback | None = None, on_stderr: OutputCallback | None = None) -> Result:
        """See `Process.wait`."""
        dispatcher = _TextDispatcher(on_stdout, on_stderr)

        async def dispatch(stream: str, data: bytes) -> None:
            if inspect.isawaitable(result := dispatcher.dispatch(stream, data)):
                await result

        async for chunk in self:
            await dispatch(*chunk)
        for stream in ("stdout", "stderr"):
            await dispatch(stream, b"")
        fields, may_have_notes = self._get_output()
        return Result(*fields, tuple(await await_task(self._handle.list_notes())) if may_have_notes else ())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._output is None:
            with suppress(LostError):
                self.kill()
                async for _ in self:
                    pass
