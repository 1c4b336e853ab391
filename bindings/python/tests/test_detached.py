"""Detached commands, and ports and hosts that are added to a running session."""

import signal
import urllib.request
from pathlib import Path

from support import MockModel, wait_until

from ravelin import Sandbox, Session


def test_log_is_followed_and_bounded(session: Session) -> None:
    command = session.spawn_detached("echo first; echo second >&2; exit 3")
    assert b"".join(chunk.data for chunk in command.follow_log()) == b"first\nsecond\n"
    assert session.get_detached(command.id).wait().code == 3

    command = session.spawn_detached(["seq", "100000"], max_output=4096)
    command.wait()
    log = command.read_log()
    assert log.data.endswith(b"\n100000\n") and len(log.data) <= 4096
    assert log.dropped_bytes + len(log.data) == 588895


async def test_signal_and_kill(session: Session) -> None:
    asynchronous = session.to_async()
    first, second = [await asynchronous.spawn_detached(["sleep", "600"]) for _ in range(2)]
    assert [info.is_running for info in await asynchronous.list_detached()] == [True, True]
    await first.send_signal(signal.SIGTERM)
    await second.kill()
    assert [(await command.wait()).signal for command in (first, second)] == [signal.SIGTERM, signal.SIGKILL]
    assert [chunk.is_complete async for chunk in first.follow_log()] == [True]
    assert [info.is_running for info in session.list_detached()] == [False, False]


def test_port_is_published_on_a_free_host_port(via: str, workspace: Path) -> None:
    (workspace / "page").write_text("served")
    with Sandbox(via=via, read=".", allow_additions=True).start() as session:
        server = session.spawn_detached("python3 -u -m http.server --bind 127.0.0.1 8000")
        wait_until(lambda: b"Serving" in server.read_log().data)
        host_port = session.publish_port(8000)
        assert session.list_ports() == {8000: host_port}
        assert urllib.request.urlopen(f"http://127.0.0.1:{host_port}/page").read() == b"served"


def test_report_has_the_ports(via: str, workspace: Path) -> None:
    [published] = Sandbox(via=via, publish="0:8000").run("true").report.ports
    assert published.port == 8000 and published.host_port != 0


def test_host_is_reachable_once_allowed(via: str, workspace: Path, model: MockModel) -> None:
    command = ["curl", "-sf", "-d", '{"model": "mock"}', f"{model.base_url}/chat/completions"]
    with Sandbox(via=via, allow_additions=True).start() as session:
        assert session.run(command).exit_code != 0
        session.allow_host(f"127.0.0.1:{model.server_port}")
        assert "done" in session.run(command, check=True).stdout
