"""`ravelin mcp`, driven by the official MCP client."""

import asyncio
import os
import re
import shutil
import subprocess
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Literal

import pytest
from mcp import Client, StdioServerParameters
from mcp.types import TextContent

SECRET = "dummy-secret"
TEST_TIMEOUT_SECONDS = 60


@pytest.fixture
def workspace(tmp_path: Path) -> Path:
    """A directory to grant, with a denied file in it and another file beside it."""
    directory = tmp_path / "work"
    directory.mkdir()
    (directory / ".env").write_text(SECRET)
    (tmp_path / "outside").write_text(SECRET)
    return directory


def build_environment(workspace: Path) -> dict[str, str]:
    directory = str(workspace.parent)
    return {
        "PATH": os.environ["PATH"],
        "HOME": f"{directory}/home",
        "XDG_RUNTIME_DIR": directory,
        "XDG_STATE_HOME": f"{directory}/state",
    }


@asynccontextmanager
async def connect_client(
    workspace: Path, *flags: str, mode: Literal["auto", "legacy"] = "auto"
) -> AsyncIterator[Client]:
    program = shutil.which("ravelin")
    assert program is not None
    server = StdioServerParameters(
        command=program,
        args=["mcp", "--via", "userns", "--deny", ".env", *flags],
        env=build_environment(workspace),
        cwd=workspace,
    )
    async with Client(server, mode=mode, read_timeout_seconds=TEST_TIMEOUT_SECONDS) as client:
        yield client


async def call_tool(client: Client, name: str, *, fails: bool = False, **arguments: object) -> str:
    """Returns the text of the result, which must be an error if and only if `fails`."""
    result = await client.call_tool(name, arguments)
    [content] = result.content
    assert isinstance(content, TextContent)
    assert bool(result.is_error) == fails, content.text
    return content.text


async def wait_until(predicate: Callable[[], bool]) -> None:
    async with asyncio.timeout(TEST_TIMEOUT_SECONDS):
        while not predicate():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


def is_locked(path: Path) -> bool:
    return subprocess.run(["flock", "--nonblock", path, "true"], check=False).returncode != 0


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_tools_share_one_session(workspace: Path, mode: Literal["auto", "legacy"]) -> None:
    async with connect_client(workspace, mode=mode) as client:
        names = sorted(tool.name for tool in (await client.list_tools()).tools)
        assert names == ["list_directory", "read_file", "run_command", "write_file"]
        await call_tool(client, "write_file", path="/tmp/a/notes", content="é\r\n")
        await call_tool(client, "write_file", path="/tmp/a/notes", content="two", append=True)
        command = "[[ -n $BASH ]] && pwd && cat - /tmp/a/notes >copy; echo last >&2"
        text = await call_tool(client, "run_command", command=command, stdin="input ")
        assert text == f"{workspace}\nlast\n[exit code 0]"
        assert await call_tool(client, "read_file", path="copy") == "input é\r\ntwo"
        assert await call_tool(client, "list_directory") == ".env (12 bytes)\ncopy (13 bytes)\n"
        text = await call_tool(client, "run_command", fails=True, command="pwd; exit 3", cwd="/usr")
        assert text == "/usr\n[exit code 3]"
    assert (workspace / "copy").read_bytes() == "input é\r\ntwo".encode()


async def test_denials_name_the_rule_and_no_call_widens_it(workspace: Path) -> None:
    async with connect_client(workspace) as client:
        command = "ln -s .env link; cat link ../outside"
        results = [
            await call_tool(client, "run_command", fails=True, command=command),
            await call_tool(client, "read_file", fails=True, path="link"),
            await call_tool(client, "write_file", fails=True, path=".env", content=""),
        ]
        assert all("(--deny .env)" in text and SECRET not in text for text in results), results
        assert SECRET not in await call_tool(client, "read_file", fails=True, path="../outside")
        text = await call_tool(client, "write_file", fails=True, path=".mcp.json", content="{}")
        assert "the host runs this file by itself" in text
        text = await call_tool(client, "run_command", fails=True, command="true", read="/")
        assert "unknown field" in text
    assert (workspace / ".env").read_text() == SECRET
    assert not (workspace / ".mcp.json").exists()


async def test_results_are_bounded_and_say_how_to_continue(workspace: Path) -> None:
    expected = "€" * 1000
    (workspace / "long").write_text(expected)
    async with connect_client(workspace, "--max-output", "1000") as client:
        text = await call_tool(client, "run_command", command="seq 200000")
        assert re.fullmatch(r"1\n2\n.*\[\d+ bytes omitted\].*\n200000\n\[exit code 0\]", text, re.S)
        assert len(text) < 1100

        async def read_all_parts(tool: str, path: str) -> str:
            contents = ""
            offset = 0
            while True:
                part = await call_tool(client, tool, path=path, offset=offset)
                assert len(part.encode()) < 1100
                match = re.search(r"(\n\[\d+ bytes|\[\d+ entries) in .* offset (\d+)\]$", part)
                if match is None:
                    return contents + part
                contents += part[: match.start()]
                offset = int(match[2])

        assert await read_all_parts("read_file", "long") == expected
        await call_tool(client, "run_command", command="mkdir many; cd many; mkdir {100..999}")
        listing = await read_all_parts("list_directory", "many")
        assert listing.split() == [f"{index}/" for index in range(100, 1000)]
        assert "binary file" in await call_tool(client, "read_file", fails=True, path="/bin/sh")
        assert "not a regular" in await call_tool(client, "read_file", fails=True, path="/dev/zero")


async def test_call_cannot_extend_the_servers_timeout(workspace: Path) -> None:
    async with connect_client(workspace, "--timeout", "300ms") as client:
        text = await call_tool(client, "run_command", fails=True, command="sleep 600", timeout_seconds=2**63)
        assert "[exit code 124]" in text


async def test_cancellation_and_disconnection_terminate_commands(workspace: Path) -> None:
    lock = workspace / "lock"
    command = "flock lock sleep 600"
    async with connect_client(workspace) as client:
        call = asyncio.create_task(call_tool(client, "run_command", command=command))
        await wait_until(lambda: is_locked(lock))
        call.cancel()
        await wait_until(lambda: not is_locked(lock))
        await call_tool(client, "run_command", command=f"{command} &")
        await wait_until(lambda: is_locked(lock))
    await wait_until(lambda: not is_locked(lock))


async def test_model_can_review_and_restore_an_overlay_but_not_apply_it(workspace: Path) -> None:
    (workspace / "source").mkdir()
    (workspace / "source/file").write_text("old\n")
    async with connect_client(workspace, "--overlay", "task", "--mount", ".:/workspace") as client:
        names = sorted(tool.name for tool in (await client.list_tools()).tools)
        expected = ["diff_overlay", "restore_overlay", "snapshot_overlay"]
        assert [name for name in names if "overlay" in name] == expected
        assert await call_tool(client, "diff_overlay") == "[no changes]"
        await call_tool(client, "write_file", path="/workspace/source/file", content="new\n")
        assert "-old\n+new\n" in await call_tool(client, "diff_overlay", patch=True)
        await call_tool(client, "snapshot_overlay", tag="edited")
        await call_tool(client, "run_command", command="rm source/file; mv source moved")
        assert "source/file" in await call_tool(client, "diff_overlay")
        await call_tool(client, "restore_overlay", tag="edited")
        assert await call_tool(client, "read_file", path="source/file") == "new\n"
        await call_tool(client, "restore_overlay", fails=True, tag="missing")
    assert (workspace / "source/file").read_text() == "old\n"


async def test_diff_omits_the_directories_that_the_session_cannot_write(workspace: Path) -> None:
    other = workspace.parent / "other"
    other.mkdir()
    (other / "key").write_text(SECRET)
    async with connect_client(workspace, "--overlay", "task", "--write", str(other)) as client:
        await call_tool(client, "run_command", command=f"rm {other}/key")
    async with connect_client(workspace, "--overlay", "task", "--write", ".") as client:
        assert await call_tool(client, "diff_overlay", patch=True) == "[no changes]"
        for path in [str(other), f"{workspace}/../other"]:
            text = await call_tool(client, "diff_overlay", fails=True, patch=True, paths=[path])
            assert "must be an absolute path" in text
        await call_tool(client, "write_file", path="added", content="new\n")
        assert await call_tool(client, "diff_overlay") == f"added         {workspace}/added\n"


def test_rejected_rules_end_the_server_before_any_message(workspace: Path) -> None:
    result = subprocess.run(
        ["ravelin", "mcp", "--via", "userns", "--read", "missing"],
        env=build_environment(workspace),
        cwd=workspace,
        input=b"",
        capture_output=True,
        check=False,
    )
    assert (result.returncode, result.stdout) == (125, b"")
    assert b"missing" in result.stderr
