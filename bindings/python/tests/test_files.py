"""The file API."""

import errno
import hashlib
import os
from pathlib import Path

import pytest

import ravelin
from ravelin import Sandbox, Session


def test_files_are_shared_with_commands(session: Session, workspace: Path) -> None:
    files = session.files
    files.write("new/file", "é\r\n", mode=0o600)
    files.write("new/file", bytearray(b"more"), append=True)
    assert files.read_text(workspace / "new/file") == session.run("cat new/file").stdout == "é\r\nmore"
    session.run("ln -s file new/link")
    files.make_dir("new/a/b")
    listing = [(info.name, info.type, info.symlink_target) for info in files.list("new")]
    assert listing == [("a", "directory", None), ("file", "file", None), ("link", "symlink", "file")]
    info = files.get_info("new/link")
    assert (info.name, info.type, info.size, info.mode) == ("link", "file", 8, 0o600)
    assert info.modified == pytest.approx((workspace / "new/file").stat().st_mtime, abs=1e-3)
    files.rename("new", "renamed")
    assert (files.exists("new"), files.exists("renamed/file")) == (False, True)
    files.remove("renamed", recursive=True)
    assert os.listdir(workspace) == [".env"]


def test_errors_are_those_of_the_standard_library(session: Session, workspace: Path) -> None:
    files = session.files
    (workspace.parent / "outside").write_text("outside")
    session.run("ln -s .env to-denied; ln -s ../outside to-outside; echo 12345 >file")
    for path in (".env", "to-denied"):
        with pytest.raises(PermissionError, match=path):
            files.read(path)
    with pytest.raises(PermissionError):
        files.write("/usr/file", "")
    with pytest.raises(FileNotFoundError) as missing:
        files.read("to-outside")
    assert missing.value.filename.endswith("to-outside")
    with pytest.raises(IsADirectoryError):
        files.read(".")
    with pytest.raises(FileExistsError):
        files.write("file", "", exclusive=True)
    with pytest.raises(OSError) as too_large:
        files.read("file", max_bytes=3)
    assert too_large.value.errno == errno.EFBIG
    session.stop()
    with pytest.raises(ravelin.SessionGoneError):
        files.read("file")


def test_streams(session: Session) -> None:
    data = b"line\n" + os.urandom(5 << 20)
    with session.files.open_writer("/tmp/large") as writer:
        writer.write(data[:10])
        writer.write(data[10:])
    assert session.run("sha256sum </tmp/large").stdout.split()[0] == hashlib.sha256(data).hexdigest()
    with session.files.open_reader("/tmp/large", offset=1) as reader:
        assert reader.readline() == b"ine\n"
        assert reader.read(2 << 20) + reader.read() == data[5:]


def test_full_file_system_fails_a_stream(via: str, workspace: Path) -> None:
    with Sandbox(via=via, tmp_size="1M").start() as session:
        with pytest.raises(OSError) as error, session.files.open_writer("/tmp/large") as writer:
            for _ in range(64):
                writer.write(bytes(100_000))
        assert error.value.errno == errno.ENOSPC


async def test_asyncio(session: Session, tmp_path: Path) -> None:
    files = session.to_async().files
    data = os.urandom(3 << 20)
    async with await files.open_writer("/tmp/tree/large") as writer:
        await writer.write(data)
    async with await files.open_reader("/tmp/tree/large") as reader:
        assert b"".join([chunk async for chunk in reader]) == data
    await files.download("/tmp/tree", tmp_path / "copy")
    await files.upload(tmp_path / "copy", "/tmp/second")
    await files.rename("/tmp/second/large", "/tmp/second/renamed")
    assert await files.read("/tmp/second/renamed") == data
    assert [info.name for info in await files.list("/tmp/second")] == ["renamed"]
    await files.remove("/tmp/second/renamed")
    assert not await files.exists("/tmp/second/renamed")
