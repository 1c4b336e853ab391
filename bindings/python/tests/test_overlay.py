"""Overlays."""

import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import pytest

import ravelin
from ravelin import AsyncOverlay, AsyncSandbox, Overlay, Sandbox


@pytest.fixture
def overlay(workspace: Path) -> Iterator[Overlay]:
    overlay = Overlay(f"test-{uuid.uuid4().hex}")
    overlay.create()
    yield overlay
    overlay.discard()


def test_diff_apply_and_undo(via: str, workspace: Path, overlay: Overlay) -> None:
    Path("old").write_text("old\n")
    result = Sandbox(via=via, write=".", overlay=overlay.name).run(r"rm old; echo new >new; echo x >$'\xff'")
    assert result.report.overlay and result.report.overlay.change_count == 3
    assert sorted(os.listdir()) == [".env", "old"]
    changes = [(change.path.name, change.status, change.new_mode) for change in overlay.diff()]
    assert changes == [("new", "added", 0o644), ("old", "deleted", None), (os.fsdecode(b"\xff"), "added", 0o644)]
    assert b"+new\n" in overlay.create_patch("new")
    with pytest.raises(ValueError, match="paths is empty"):
        overlay.apply([])
    assert [change.path for change in overlay.apply(["new", "old"])] == [workspace / "new", workspace / "old"]
    assert sorted(os.listdir()) == [".env", "new"]
    overlay.undo()
    assert sorted(os.listdir()) == [".env", "old"]


def test_conflict_changes_nothing(via: str, workspace: Path, overlay: Overlay) -> None:
    Path("file").write_text("original")
    Sandbox(via=via, write=".", overlay=overlay.name).run("echo sandbox >file", check=True)
    Path("file").write_text("host")
    with pytest.raises(ravelin.ConflictError) as error:
        overlay.apply()
    assert (error.value.paths, Path("file").read_text()) == ((workspace / "file",), "host")
    overlay.apply(force=True)
    assert Path("file").read_text() == "sandbox\n"


async def test_snapshot_restore_and_fork_in_a_session(via: str, overlay: Overlay) -> None:
    asynchronous = AsyncOverlay(overlay.name)
    async with await AsyncSandbox(via=via, write=".", overlay=overlay.name).start() as session:
        await session.files.write("file", "first")
        await asynchronous.snapshot("first")
        await session.files.write("file", "second")
        fork = await asynchronous.fork(f"{overlay.name}-fork")
        await asynchronous.restore("first")
        assert await session.files.read_text("file") == "first"
        info = await asynchronous.get_info()
        assert (info.snapshots, info.is_in_use) == (["first"], True)
    assert (await AsyncSandbox(via=via, write=".", overlay=fork.name).run("cat file")).stdout == "second"
    await fork.discard()
    assert [info.name for info in await AsyncOverlay.list_all()] == [overlay.name]
