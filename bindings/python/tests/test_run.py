"""Blocking commands, each in a sandbox of its own and in a session."""

import dataclasses
import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from support import SECRET, TEST_TIMEOUT, create_sleep_duration, is_sleeping, wait_until

import ravelin
from ravelin import Sandbox, Session

Runner = Sandbox | Session


@pytest.fixture(params=["sandbox", "session"])
def runner(request: pytest.FixtureRequest, sandbox: Sandbox) -> Iterator[Runner]:
    if request.param == "sandbox":
        yield sandbox
    else:
        with sandbox.start() as session:
            yield session


def test_result_has_output_and_exit_code(runner: Runner, via: str) -> None:
    result = runner.run(r"printf 'é\377'; echo error >&2; exit 124")
    assert (result.exit_code, result.outcome) == (124, "exited")
    assert (result.stdout, result.stdout_bytes, result.stderr) == ("é\ufffd", b"\xc3\xa9\xff", "error\n")
    assert result.report.via == via
    assert result.report.layers.seccomp
    assert pickle.loads(pickle.dumps(result)) == result


def test_arguments_environment_and_directory(runner: Runner, workspace: Path) -> None:
    (workspace / "sub").mkdir()
    script = 'printf "%s|" "$0" "$1" "$NAME" "$PWD"'
    result = runner.run(["sh", "-c", script, Path("a b"), os.fsdecode(b"\xff")], env={"NAME": "$x"}, cwd="sub")
    assert result.stdout_bytes == b"a b|\xff|$x|" + bytes(workspace / "sub") + b"|"


def test_denial_is_reported(runner: Runner, workspace: Path) -> None:
    result = runner.run(["cat", ".env"])
    assert result.exit_code == 1
    assert SECRET not in result.stdout
    assert [(denial.operation, denial.path) for denial in result.denials] == [("read", str(workspace / ".env"))]
    assert any(".env" in note for note in result.notes)


def test_report_has_every_key_of_the_command_line(sandbox: Sandbox, via: str) -> None:
    expected = json.loads(subprocess.check_output(["ravelin", "run", "--via", via, "--report", "-", "--", "true"]))
    report = dataclasses.asdict(sandbox.run(["true"]).report)
    assert expected.keys() <= report.keys()
    assert expected["layers"].keys() == report["layers"].keys()
    assert expected["usage"].keys() == report["usage"].keys()


def test_missing_program_is_a_result(runner: Runner) -> None:
    result = runner.run(["no-such-program"])
    assert (result.exit_code, result.outcome) == (127, "exec-failed")
    assert "no-such-program: command not found" in result.notes[0]


def test_check_raises(runner: Runner) -> None:
    with pytest.raises(ravelin.CommandError, match="exit code 3\nreason") as error:
        runner.run("echo reason >&2; exit 3", check=True)
    assert pickle.loads(pickle.dumps(error.value)).result.exit_code == 3


def test_timeout_kills_descendants(runner: Runner) -> None:
    duration = create_sleep_duration()
    with pytest.raises(TimeoutError) as error:
        runner.run(f"setsid sleep {duration} & wait", timeout=0.2, check=True)
    assert isinstance(error.value, ravelin.CommandTimeoutError)
    assert error.value.result.outcome == "timeout"
    wait_until(lambda: not is_sleeping(duration))


def test_large_input_and_output_do_not_deadlock(runner: Runner) -> None:
    data = os.urandom(5 << 20)
    assert runner.run(["cat"], stdin=data).stdout_bytes == data
    assert runner.run(["head", "-c1"], stdin=data).stdout_bytes == data[:1]
    assert runner.run(["cat"], stdin="").stdout == ""


def test_callbacks_get_all_output_and_the_result_is_bounded(runner: Runner) -> None:
    stdout: list[str] = []
    stderr: list[str] = []
    script = "yes € | head -c 400000; echo e >&2"
    result = runner.run(script, on_stdout=stdout.append, on_stderr=stderr.append, max_output=4)
    assert ("".join(stdout), stderr) == ("€\n" * 100_000, ["e\n"])
    assert (result.stdout, result.stdout_truncated, result.stderr_truncated) == ("€\n", True, False)


def test_character_split_between_chunks(sandbox: Sandbox) -> None:
    texts: list[str] = []
    process = sandbox.spawn(r"printf 'a\303'; read; printf '\251\303'", stdin=True)
    process.wait(on_stdout=lambda text: (texts.append(text), process.close_stdin()))
    assert texts == ["a", "é", "\ufffd"]


def test_merged_streams_keep_their_order(runner: Runner) -> None:
    result = runner.run("for i in 1 2 3; do echo o$i; echo e$i >&2; done", merge_stderr=True)
    assert (result.stdout.split(), result.stderr) == (["o1", "e1", "o2", "e2", "o3", "e3"], "")


def test_interactive_process(runner: Runner) -> None:
    with runner.spawn(["cat"], stdin=True) as process:
        process.send_stdin("first\n")
        assert next(iter(process)) == ravelin.Chunk("stdout", b"first\n")
        process.send_signal(signal.SIGTERM)
        result = process.wait()
    assert (result.outcome, result.report.signal, result.stdout) == ("signaled", signal.SIGTERM, "first\n")
    assert process.wait() == result


def test_terminal(runner: Runner) -> None:
    with runner.spawn("stty -echo; stty size; read; stty size; cat", pty=(30, 100)) as process:
        assert next(iter(process)).data.startswith(b"30 100")
        process.resize(40, 120)
        process.send_stdin("\npartial")
        process.close_stdin()
        assert process.wait().stdout.split() == ["30", "100", "40", "120", "partial"]


def test_process_without_input_or_terminal(sandbox: Sandbox) -> None:
    with sandbox.spawn(["sleep", "600"]) as process:
        with pytest.raises(ravelin.InvalidRequestError, match="standard input is not open"):
            process.send_stdin("x")
        with pytest.raises(ravelin.InvalidRequestError, match="no terminal"):
            process.resize(1, 1)


def test_dropping_a_process_kills_it(runner: Runner) -> None:
    duration = create_sleep_duration()
    process = runner.spawn(["sleep", duration])
    wait_until(lambda: is_sleeping(duration))
    del process
    wait_until(lambda: not is_sleeping(duration))


def test_threads_wait_without_the_gil(runner: Runner, workspace: Path) -> None:
    # Each command exits only after all have started.
    script = "touch {}.flag; until [ $(ls *.flag | wc -l) = 6 ]; do sleep 0.05; done; echo {}"
    with ThreadPoolExecutor(6) as pool:
        results = pool.map(lambda index: runner.run(script.format(index, index), timeout=TEST_TIMEOUT), range(6))
        assert [result.stdout for result in results] == [f"{index}\n" for index in range(6)]


def test_kill_wakes_every_waiting_thread(runner: Runner) -> None:
    process = runner.spawn(["sleep", "600"])
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(process.wait) for _ in range(3)]
        process.kill()
        assert [future.result(TEST_TIMEOUT).exit_code for future in futures] == [137] * 3


def test_keyboard_interrupt_kills_only_the_command(via: str, workspace: Path) -> None:
    duration = create_sleep_duration()
    script = f"""
import ravelin
session = ravelin.Sandbox(via={via!r}).start()
try:
    session.run(["sleep", {duration!r}])
except KeyboardInterrupt:
    print(session.run("pgrep -c sleep").stdout, end="")
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, process_group=0) as child:
        wait_until(lambda: is_sleeping(duration))
        # As a terminal does.
        os.killpg(child.pid, signal.SIGINT)
        assert child.communicate(timeout=TEST_TIMEOUT)[0] == b"0\n"


def test_forked_child_leaves_the_session_alone(via: str, workspace: Path) -> None:
    script = f"""
import os, sys, ravelin
sandbox = ravelin.Sandbox(via={via!r})
session = sandbox.start()
session.run("echo parent >/tmp/file")
if os.fork() == 0:
    try:
        session.run("true")
    except RuntimeError:
        print(ravelin.Session.connect(session.name).run("cat /tmp/file").stdout, sandbox.run("echo child").stdout)
    sys.exit()
os.wait()
print(session.run("cat /tmp/file").stdout)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=TEST_TIMEOUT)
    assert output.split() == ["parent", "child", "parent"]


def test_results_keep_no_descriptor(session: Session) -> None:
    session.run("false")
    before = len(os.listdir("/proc/self/fd"))
    results = [session.run(["false"]) for _ in range(30)]
    wait_until(lambda: len(os.listdir("/proc/self/fd")) < before + len(results) // 2)


def test_rules_take_python_values(via: str, workspace: Path) -> None:
    sandbox = Sandbox(
        via=via, read=workspace, deny={"*.pem"}, env={"home": "a"}, timeout=timedelta(minutes=1), pids=None
    )
    assert sandbox.run('echo "$home"; cat .env; touch new').stdout == f"a\n{SECRET}"
    assert not (workspace / "new").exists()


def test_current_directory_is_granted_unless_it_is_home(via: str, workspace: Path) -> None:
    sandbox = Sandbox.for_current_directory(via=via)
    sandbox.run("touch new", check=True)
    assert (workspace / "new").exists()
    os.chdir(Path.home())
    with pytest.raises(ravelin.InvalidRequestError, match="home directory"):
        sandbox.run("true")


def test_config_file_cannot_bypass_the_helper(workspace: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("RAVELIN_SOCKET", str(workspace / "absent"))
    Path("rules.toml").write_text('via = "userns"')
    with pytest.raises(ravelin.UnauthorizedError):
        Sandbox.from_config_file("rules.toml").run("true")
    with pytest.raises(ravelin.TryAgainError):
        Sandbox().run("true")
    assert Sandbox(via="userns").run("true").exit_code == 0


def test_invalid_arguments_name_the_cause(workspace: Path) -> None:
    with pytest.raises(ravelin.InvalidRequestError, match='Is "write" meant'):
        Sandbox(wirte=["."])
    with pytest.raises(ravelin.InvalidRequestError, match='"memory": "lots" is not a size'):
        Sandbox(memory="lots")
    with pytest.raises(ravelin.InvalidRequestError, match='"deny": it contains a null'):
        Sandbox(deny=[None])
    with pytest.raises(ravelin.InvalidRequestError, match="no/such/path"):
        Sandbox(via="userns", read="/no/such/path").run("true")
    with pytest.raises(ValueError, match="timeout must be a positive"):
        Sandbox().run("true", timeout=-1)
    with pytest.raises(ValueError, match="empty list"):
        Sandbox().run([])
    with pytest.raises(TypeError, match="'envs'"):
        Sandbox().run("true", envs={})


def test_program_that_a_command_modified_is_not_executed(workspace: Path) -> None:
    package = Path(ravelin.__file__).parent
    subprocess.run(["cp", "-r", package, "."], check=True)
    subprocess.run(["install", "-D", package.parent / "bin/ravelin", "bin/ravelin"], check=True)
    script = """
import ravelin
sandbox = ravelin.Sandbox(via="userns", write=".")
sandbox.run("cp --remove-destination /bin/true bin/ravelin", check=True)
sandbox.run("true")
"""
    stderr = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "UnsupportedError: the ravelin program was modified" in stderr
