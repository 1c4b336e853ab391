"""The OpenAI Agents SDK."""

import asyncio
import io
import urllib.request
from pathlib import Path

import pytest
from agents import OpenAIChatCompletionsModel, RunConfig, Runner
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxPathGrant, SandboxRunConfig, errors
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.sandbox.manifest import Environment
from openai import AsyncOpenAI
from support import MockModel

from ravelin import Overlay, Session
from ravelin.integrations.openai_agents import RavelinSandboxClient, RavelinSandboxClientOptions, _interactive, _session


async def test_agent_works_in_the_workspace(via: str, workspace: Path, model: MockModel) -> None:
    model.tool_calls = [
        ("exec_command", {"cmd": "pwd; tr a-z A-Z <input >output", "yield_time_ms": 30000}),
        ("exec_command", {"cmd": "cat .env", "yield_time_ms": 30000}),
    ]
    agent = SandboxAgent(
        name="agent",
        model=OpenAIChatCompletionsModel("mock", AsyncOpenAI(base_url=model.base_url, api_key="dummy")),
        capabilities=[Shell()],
        default_manifest=Manifest(entries={"input": File(content=b"hello")}),
    )
    client = RavelinSandboxClient(workspace=workspace, via=via, deny=[".env"])
    result = await Runner.run(agent, "go", run_config=RunConfig(sandbox=SandboxRunConfig(client=client)))
    assert result.final_output == "done"
    assert (workspace / "output").read_text() == "HELLO"
    first, denied = model.get_tool_outputs()
    assert "/workspace\n" in first
    assert "Permission denied" in denied and "ravelin: " in denied
    assert Session.list_all() == []


async def test_serialized_state_resumes_from_its_snapshot(via: str, tmp_path: Path) -> None:
    client = RavelinSandboxClient(via=via)
    manifest = Manifest(environment=Environment(value={"NAME": "value"}))
    session = await client.create(manifest=manifest, snapshot=LocalSnapshotSpec(base_path=tmp_path))
    async with session:
        await session.write(Path("directory/file"), io.BytesIO(b"\xff\0"))
        assert await session.read_bounded(Path("directory/file"), max_bytes=1) == b"\xff"
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await session.read(Path("missing"))
        with pytest.raises(errors.ExecTimeoutError):
            await session.exec("sleep 600", timeout=0.1)
    payload = client.serialize_session_state(session.state)
    await client.delete(session)

    other_client = RavelinSandboxClient(via=via)
    async with await other_client.resume(other_client.deserialize_session_state(payload)) as resumed:
        assert (await resumed.read(Path("directory/file"))).read() == b"\xff\0"
        assert (await resumed.exec("echo $NAME")).stdout == b"value\n"
    await other_client.delete(resumed)


async def test_resume_keeps_the_users_changes(workspace: Path, tmp_path: Path) -> None:
    client = RavelinSandboxClient(workspace=workspace, via="userns")
    async with await client.create(snapshot=LocalSnapshotSpec(base_path=tmp_path)) as session:
        await session.exec("echo agent >file")
    (workspace / "file").write_text("user")
    async with await client.resume(session.state) as resumed:
        assert (await resumed.exec("cat file")).stdout == b"user"


async def test_terminal_port_and_path_grant(via: str, workspace: Path) -> None:
    (workspace / "page").write_text("served")
    client = RavelinSandboxClient(via=via)
    grant = SandboxPathGrant(path="/mnt/data", host_path=str(workspace), read_only=True)
    options = RavelinSandboxClientOptions(exposed_ports=(8000,))
    async with await client.create(manifest=Manifest(extra_path_grants=(grant,)), options=options) as session:
        assert not (await session.exec("touch /mnt/data/new")).ok()
        script = "read directory; cd $directory; exec python3 -m http.server --bind 127.0.0.1 8000"
        process_id = (await session.pty_exec_start(script, tty=True, yield_time_s=0)).process_id
        output = (await session.pty_write_stdin(session_id=process_id, chars="/mnt/data\n")).output
        while b"Serving" not in output:
            output += (await session.pty_write_stdin(session_id=process_id, chars=" ")).output
        url = (await session.resolve_exposed_port(8000)).url_for("http") + "page"
        assert (await asyncio.to_thread(urllib.request.urlopen, url)).read() == b"served"
        assert (await session.pty_write_stdin(session_id=process_id, chars="\x03", yield_time_s=30)).exit_code == 0
    await client.delete(session)


async def test_image_and_overlay_leave_the_workspace_alone(via: str, workspace: Path, images: Path) -> None:
    overlay = Overlay(f"agents-{via}")
    client = RavelinSandboxClient(workspace=".", via=via, image=images / "debian", root=True, overlay=overlay.name)
    async with await client.create() as session:
        await session.write(Path("file"), io.BytesIO(b"written"))
        assert (await session.exec("whoami; cat file")).stdout == b"root\nwritten"
    assert not (workspace / "file").exists()
    overlay.apply()
    overlay.discard()
    assert (workspace / "file").read_text() == "written"


async def test_rule_from_an_iterator_applies(workspace: Path) -> None:
    client = RavelinSandboxClient(workspace=workspace, via="userns", deny=workspace.glob(".env"))
    async with await client.create() as session:
        assert b"Permission denied" in (await session.exec("cat .env")).stderr


def test_cwd_is_rejected() -> None:
    with pytest.raises(ValueError, match="manifest's root"):
        RavelinSandboxClient(cwd="/tmp")


async def test_colon_in_the_root_is_rejected(workspace: Path) -> None:
    session = await RavelinSandboxClient(workspace=workspace, via="userns").create(manifest=Manifest(root="/a:/b"))
    with pytest.raises(ValueError, match="colon"):
        await session.start()


async def test_archive_size_is_limited(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_session, "_MAX_ARCHIVE_BYTES", 1 << 20)
    client = RavelinSandboxClient(via="userns")
    async with await client.create() as session:
        await session.exec("truncate --size 64M sparse")
        with pytest.raises(errors.WorkspaceArchiveReadError) as raised:
            await session.persist_workspace()
        assert "is over 1048576 bytes" in str(raised.value.__cause__)
        await session.exec("rm sparse")
    await client.delete(session)


async def test_output_of_one_poll_is_limited(workspace: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_interactive, "_MAX_BUFFERED_BYTES", 1 << 20)
    async with await RavelinSandboxClient(workspace=workspace, via="userns").create() as session:
        update = await session.pty_exec_start("head -c 8M /dev/zero; echo end", yield_time_s=30)
    assert update.exit_code == 0
    assert len(update.output) <= 1 << 20 and update.output.endswith(b"end\n")
