"""Open files in a session, for transfers in constant memory."""

from __future__ import annotations

import io
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from . import _native
from ._command import Data, encode_data
from ._waiting import await_task, wait_for_task

if TYPE_CHECKING:
    from typing_extensions import Buffer, Self

# With chunks of 1 MiB, a transfer takes almost twice as long.
CHUNK_BYTES = 1 << 18


class RawReader(io.RawIOBase):
    def __init__(self, handle: _native.FileReader) -> None:
        self._handle = handle

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer).cast("B")
        data = wait_for_task(self._handle.read(min(len(view), CHUNK_BYTES)))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: wait_for_task(self._handle.read(CHUNK_BYTES)), b""))

    def close(self) -> None:
        super().close()
        self._handle.close()


class RawWriter(io.RawIOBase):
    def __init__(self, handle: _native.FileWriter) -> None:
        self._handle = handle
        self._error: BaseException | None = None

    def writable(self) -> bool:
        return True

    def write(self, buffer: Buffer) -> int:
        # BufferedWriter retries in `close`, which must report the first error and not that the file is closed.
        if self._error is not None:
            raise self._error
        data = memoryview(buffer).cast("B")[:CHUNK_BYTES].tobytes()
        try:
            wait_for_task(self._handle.write(data))
        except BaseException as error:
            self._error = error
            raise
        return len(data)

    def close(self) -> None:
        if not self.closed:
            super().close()
            if self._error is None:
                wait_for_task(self._handle.finish())


class AsyncFileReader:
    """A file that is open for reading. Iterating over it yields chunks."""

    def __init__(self, handle: _native.FileReader) -> None:
        self._handle = handle

    async def read(self, size: int = CHUNK_BYTES) -> bytes:
        """Returns up to `size` bytes and at most 256 KiB, or none at the end of the file."""
        if size < 0:
            raise ValueError(f"size must not be negative, and is {size}: AsyncFiles.read reads a whole file")
        return await await_task(self._handle.read(min(size, CHUNK_BYTES)))

    def close(self) -> None:
        """Closes the file."""
        self._handle.close()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await self.read():
            yield chunk

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


class AsyncFileWriter:
    """A file that is open for writing."""

    def __init__(self, handle: _native.FileWriter) -> None:
        self._handle = handle
        self._is_closed = False

    async def write(self, data: Data) -> None:
        """Writes all of `data`."""
        await await_task(self._handle.write(encode_data(data)))

    async def close(self) -> None:
        """Closes the file. The write has succeeded only if this does."""
        if not self._is_closed:
            self._is_closed = True
            await await_task(self._handle.finish())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, exception_type: type[BaseException] | None, *details: object) -> None:
        if exception_type is None:
            await self.close()
        else:
            self._handle.abort()
