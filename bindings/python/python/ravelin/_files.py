"""A session's files."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from . import _native
from ._command import Data, StrPath, encode_data
from ._file_streams import CHUNK_BYTES, AsyncFileReader, AsyncFileWriter, RawReader, RawWriter
from ._waiting import await_task, wait_for_task

FileType: TypeAlias = Literal["file", "directory", "symlink", "other"]


class FileInfo(NamedTuple):
    """A file's metadata. `mode` has only the permission bits, and `modified` is a Unix time."""

    name: str
    type: FileType
    size: int
    mode: int
    uid: int
    gid: int
    modified: float
    symlink_target: str | None


def _get_file_name(path: StrPath) -> str:
    return os.path.basename(os.path.normpath(path))


def _build_write_flags(append: bool, exclusive: bool, mode: int | None) -> _native._WriteFlags:
    return (True, append, exclusive, mode)


class _BaseFiles:
    def __init__(self, session: _native.Session) -> None:
        self._session = session

    @property
    def _handle(self) -> _native.Files:
        return self._session.get_files()


class Files(_BaseFiles):
    """File operations that run inside the sandbox, under the same rules as its commands.

    A relative path starts at the session's working directory. Errors are `OSError` and its subclasses: a denied path
    raises `PermissionError`, and one outside every grant `FileNotFoundError`.
    """

    def read(self, path: StrPath, *, max_bytes: int | None = None) -> bytes:
        """Returns a file's contents. A file over `max_bytes`, by default 256 MiB, raises `EFBIG`."""
        return wait_for_task(self._handle.read(path, max_bytes))

    def read_text(self, path: StrPath, *, max_bytes: int | None = None) -> str:
        """Returns a file's contents as UTF-8, with its line endings unchanged."""
        return self.read(path, max_bytes=max_bytes).decode()

    def write(
        self, path: StrPath, data: Data, *, append: bool = False, exclusive: bool = False, mode: int | None = None
    ) -> None:
        """Writes a file, and creates its missing parents. If `exclusive`, the file must not exist."""
        wait_for_task(self._handle.write(path, encode_data(data), _build_write_flags(append, exclusive, mode)))

    def open_reader(self, path: StrPath, *, offset: int = 0) -> io.BufferedReader:
        """Opens a file of any size for reading from `offset`."""
        return io.BufferedReader(RawReader(wait_for_task(self._handle.open(path, offset))), CHUNK_BYTES)

    def open_writer(
        self, path: StrPath, *, append: bool = False, exclusive: bool = False, mode: int | None = None
    ) -> io.BufferedWriter:
        """Opens a file as `write` does. The write has succeeded only if `close` does."""
        handle = wait_for_task(self._handle.create(path, _build_write_flags(append, exclusive, mode)))
        return io.BufferedWriter(RawWriter(handle), CHUNK_BYTES // 4)

    def list(self, path: StrPath = ".") -> Sequence[FileInfo]:
        """Lists a directory, by name. Symlinks in it are not followed."""
        return [FileInfo(name, *metadata) for name, metadata in wait_for_task(self._handle.list(path))]

    def get_info(self, path: StrPath, *, follow_symlinks: bool = True) -> FileInfo:
        """Returns a file's metadata."""
        return FileInfo(_get_file_name(path), *wait_for_task(self._handle.stat(path, follow_symlinks)))

    def exists(self, path: StrPath) -> bool:
        """Whether `path` exists in the sandbox. It follows symlinks."""
        try:
            self.get_info(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def remove(self, path: StrPath, *, recursive: bool = False) -> None:
        """Removes a file, a symlink or an empty directory or, if `recursive`, a tree."""
        wait_for_task(self._handle.remove(path, recursive))

    def rename(self, source: StrPath, destination: StrPath) -> None:
        """Renames a file or a directory."""
        wait_for_task(self._handle.rename(source, destination))

    def make_dir(self, path: StrPath) -> None:
        """Creates a directory and its missing parents. It may exist."""
        wait_for_task(self._handle.create_directories(path))

    def upload(self, host_path: StrPath, path: StrPath) -> None:
        """Copies a file or a tree of the host to `path`, with modes, times and symlinks. Directories merge."""
        wait_for_task(self._handle.copy_in(host_path, path))

    def download(self, path: StrPath, host_path: StrPath) -> None:
        """Copies a file or a tree to `host_path`, as `upload` does in the other direction."""
        wait_for_task(self._handle.copy_out(path, host_path))


class AsyncFiles(_BaseFiles):
    """`Files` for asyncio."""

    async def read(self, path: StrPath, *, max_bytes: int | None = None) -> bytes:
        """See `Files.read`."""
        return await await_task(self._handle.read(path, max_bytes))

    async def read_text(self, path: StrPath, *, max_bytes: int | None = None) -> str:
        """See `Files.read_text`."""
        return (await self.read(path, max_bytes=max_bytes)).decode()

    async def write(
        self, path: StrPath, data: Data, *, append: bool = False, exclusive: bool = False, mode: int | None = None
    ) -> None:
        """See `Files.write`."""
        await await_task(self._handle.write(path, encode_data(data), _build_write_flags(append, exclusive, mode)))

    async def open_reader(self, path: StrPath, *, offset: int = 0) -> AsyncFileReader:
        """See `Files.open_reader`."""
        return AsyncFileReader(await await_task(self._handle.open(path, offset)))

    async def open_writer(
        self, path: StrPath, *, append: bool = False, exclusive: bool = False, mode: int | None = None
    ) -> AsyncFileWriter:
        """See `Files.open_writer`."""
        return AsyncFileWriter(await await_task(self._handle.create(path, _build_write_flags(append, exclusive, mode))))

    async def list(self, path: StrPath = ".") -> Sequence[FileInfo]:
        """See `Files.list`."""
        return [FileInfo(name, *metadata) for name, metadata in await await_task(self._handle.list(path))]

    async def get_info(self, path: StrPath, *, follow_symlinks: bool = True) -> FileInfo:
        """See `Files.get_info`."""
        return FileInfo(_get_file_name(path), *await await_task(self._handle.stat(path, follow_symlinks)))

    async def exists(self, path: StrPath) -> bool:
        """See `Files.exists`."""
        try:
            await self.get_info(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    async def remove(self, path: StrPath, *, recursive: bool = False) -> None:
        """See `Files.remove`."""
        await await_task(self._handle.remove(path, recursive))

    async def rename(self, source: StrPath, destination: StrPath) -> None:
        """See `Files.rename`."""
        await await_task(self._handle.rename(source, destination))

    async def make_dir(self, path: StrPath) -> None:
        """See `Files.make_dir`."""
        await await_task(self._handle.create_directories(path))

    async def upload(self, host_path: StrPath, path: StrPath) -> None:
        """See `Files.upload`."""
        await await_task(self._handle.copy_in(host_path, path))

    async def download(self, path: StrPath, host_path: StrPath) -> None:
        """See `Files.download`."""
        await await_task(self._handle.copy_out(path, host_path))
