"""Overlays: a sandbox's writes, kept apart from the host's files."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from . import _native
from ._command import StrPath
from ._report import convert_record
from ._waiting import await_task, wait_for_task

Paths: TypeAlias = StrPath | Iterable[StrPath]


class OverlayInfo(NamedTuple):
    """An overlay, the host's directories that it covers, and its snapshots' tags, oldest first."""

    name: str
    trees: list[Path]
    snapshots: list[str]
    is_in_use: bool


@dataclass(frozen=True)
class Change:
    """One path that differs from the host's. `autorun` is set if the host would run the file by itself."""

    path: Path
    status: Literal["added", "modified", "deleted", "renamed", "mode-changed"]
    old_path: Path | None
    file_type: Literal["file", "directory", "symlink", "fifo", "socket", "device"]
    old_mode: int | None
    new_mode: int | None
    autorun: Literal["git", "editor", "build"] | None
    has_conflict: bool


def _parse_change(record: dict[str, Any]) -> Change:
    for key in ("path", "old_path"):
        if f"{key}_hex" in record:
            record[key] = os.fsdecode(bytes.fromhex(record[f"{key}_hex"]))
        record[key] = record[key] and Path(record[key])
    for key in ("old_mode", "new_mode"):
        record[key] = record[key] and int(record[key], 8)
    return convert_record(Change, record)


def _parse_diff(text: str) -> list[Change]:
    return [_parse_change(record) for record in json.loads(text)["changes"]]


def _list_paths(paths: Paths) -> list[StrPath]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


class _BaseOverlay:
    def __init__(self, name: str) -> None:
        self.name = name
        self._handle = _native.Overlay(name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def _apply(self, paths: Paths | None, exclude: Paths, allow: Paths, force: bool) -> _native.Task[str]:
        selected_paths = [] if paths is None else _list_paths(paths)
        if paths is not None and not selected_paths:
            raise ValueError("paths is empty: pass None to apply every change")
        return self._handle.apply(selected_paths, _list_paths(exclude), _list_paths(allow), force)


class Overlay(_BaseOverlay):
    """The overlay that `Sandbox(overlay=name)` writes to. It persists until it is discarded.

    An operation that has started runs to completion, even if its caller is interrupted.
    """

    @staticmethod
    def list_all() -> list[OverlayInfo]:
        """Lists this user's overlays."""
        return [OverlayInfo(*fields) for fields in wait_for_task(_native.Overlay.list())]

    def create(self) -> None:
        """Creates the overlay if no sandbox has yet, so that it can be snapshotted before its first command."""
        wait_for_task(self._handle.create())

    def get_info(self) -> OverlayInfo:
        """Describes the overlay."""
        return OverlayInfo(*wait_for_task(self._handle.get_info()))

    def diff(self) -> list[Change]:
        """Lists the changes, by path."""
        return _parse_diff(wait_for_task(self._handle.diff()))

    def create_patch(self, paths: Paths = ()) -> bytes:
        """Returns the changes, or those under `paths`, as a patch for `git apply`."""
        return wait_for_task(self._handle.create_patch(_list_paths(paths)))

    def apply(
        self, paths: Paths | None = None, *, exclude: Paths = (), allow: Paths = (), force: bool = False
    ) -> list[Change]:
        """Writes the changes, or those under `paths`, to the host, and returns them.

        Raises `ConflictError` if the host changed the same file, unless `force` is set. `allow` lifts the rules for
        git's and editors' files under those paths.
        """
        return _parse_diff(wait_for_task(self._apply(paths, exclude, allow, force)))

    def undo(self, *, force: bool = False) -> None:
        """Reverses the last `apply`, with the same check for conflicts."""
        wait_for_task(self._handle.undo(force))

    def snapshot(self, tag: str) -> None:
        """Saves the current files as `tag`."""
        wait_for_task(self._handle.snapshot(tag))

    def restore(self, tag: str) -> None:
        """Returns the files to the snapshot `tag`."""
        wait_for_task(self._handle.restore(tag))

    def remove_snapshot(self, tag: str) -> None:
        """Removes the snapshot `tag`."""
        wait_for_task(self._handle.remove_snapshot(tag))

    def fork(self, new_name: str) -> Overlay:
        """Creates the overlay `new_name` with the current files."""
        wait_for_task(self._handle.fork(new_name))
        return Overlay(new_name)

    def discard(self) -> None:
        """Removes the overlay and its snapshots."""
        wait_for_task(self._handle.discard())


class AsyncOverlay(_BaseOverlay):
    """`Overlay` for asyncio."""

    @staticmethod
    async def list_all() -> list[OverlayInfo]:
        """See `Overlay.list_all`."""
        return [OverlayInfo(*fields) for fields in await await_task(_native.Overlay.list())]

    async def create(self) -> None:
        """See `Overlay.create`."""
        await await_task(self._handle.create())

    async def get_info(self) -> OverlayInfo:
        """See `Overlay.get_info`."""
        return OverlayInfo(*await await_task(self._handle.get_info()))

    async def diff(self) -> list[Change]:
        """See `Overlay.diff`."""
        return _parse_diff(await await_task(self._handle.diff()))

    async def create_patch(self, paths: Paths = ()) -> bytes:
        """See `Overlay.create_patch`."""
        return await await_task(self._handle.create_patch(_list_paths(paths)))

    async def apply(
        self, paths: Paths | None = None, *, exclude: Paths = (), allow: Paths = (), force: bool = False
    ) -> list[Change]:
        """See `Overlay.apply`."""
        return _parse_diff(await await_task(self._apply(paths, exclude, allow, force)))

    async def undo(self, *, force: bool = False) -> None:
        """See `Overlay.undo`."""
        await await_task(self._handle.undo(force))

    async def snapshot(self, tag: str) -> None:
        """See `Overlay.snapshot`."""
        await await_task(self._handle.snapshot(tag))

    async def restore(self, tag: str) -> None:
        """See `Overlay.restore`."""
        await await_task(self._handle.restore(tag))

    async def remove_snapshot(self, tag: str) -> None:
        """See `Overlay.remove_snapshot`."""
        await await_task(self._handle.remove_snapshot(tag))

    async def fork(self, new_name: str) -> AsyncOverlay:
        """See `Overlay.fork`."""
        await await_task(self._handle.fork(new_name))
        return AsyncOverlay(new_name)

    async def discard(self) -> None:
        """See `Overlay.discard`."""
        await await_task(self._handle.discard())
