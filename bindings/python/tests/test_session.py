"""The life cycle of sessions."""

import subprocess
import uuid

import pytest
from support import create_sleep_duration, is_sleeping, wait_until

import ravelin
from ravelin import Sandbox, Session


def test_background_process_runs_until_the_session_stops(sandbox: Sandbox) -> None:
    duration = create_sleep_duration()
    with sandbox.start() as session:
        assert session.run(f"sleep {duration} & echo started").stdout == "started\n"
        wait_until(lambda: is_sleeping(duration))
        assert session.is_running()
    wait_until(lambda: not is_sleeping(duration))
    assert not session.is_running()
    with pytest.raises(ravelin.SessionGoneError):
        session.run("true")
    session.stop()


def test_dropping_the_handle_stops_the_session(sandbox: Sandbox) -> None:
    name = sandbox.start().name
    wait_until(lambda: not Session.connect(name).is_running())


def test_detached_session_is_shared_by_name(sandbox: Sandbox, via: str) -> None:
    name = f"test-{uuid.uuid4()}"
    sandbox.start(name, detached=True).run("echo kept >/tmp/file")
    with Session.connect(name) as session:
        assert (name, via) in [(info.name, info.via) for info in Session.list_all()]
        assert session.run("cat /tmp/file").stdout == "kept\n"
        assert subprocess.check_output(["ravelin", "exec", name, "--", "cat", "/tmp/file"]) == b"kept\n"
        with pytest.raises(ravelin.SessionExistsError):
            sandbox.start(name)
    with pytest.raises(ravelin.SessionGoneError):
        Session.connect(name).run("true")
