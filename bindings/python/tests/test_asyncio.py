"""Commands and sessions under asyncio."""

import asyncio
from pathlib import Path

import pytest
from support import TEST_TIMEOUT, create_sleep_duration, is_sleeping, wait_until

import ravelin
from ravelin import AsyncSandbox, AsyncSession


@pytest.fixture
def sandbox(via: str, workspace: Path) -> AsyncSandbox:
    return AsyncSandbox(via=via, write=".", deny=".env")


async def test_run_with_coroutine_callback(sandbox: AsyncSandbox) -> None:
    queue: asyncio.Queue[str] = asyncio.Queue()
    result = await sandbox.run("cat - .env", stdin="input", on_stdout=queue.put)
    assert (result.exit_code, result.stdout, queue.get_nowait()) == (1, "input", "input")
    assert result.denials and result.notes


async def test_cancellation_kills_the_command(sandbox: AsyncSandbox) -> None:
    async with await sandbox.start() as session:
        for runner in (sandbox, session):
            duration = create_sleep_duration()
            task = asyncio.create_task(runner.run(f"sleep {duration} & wait"))
            await asyncio.to_thread(wait_until, lambda duration=duration: is_sleeping(duration))
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            wait_until(lambda duration=duration: not is_sleeping(duration))
        assert await session.is_running()


async def test_cancellation_during_the_start_leaves_nothing(sandbox: AsyncSandbox) -> None:
    duration = create_sleep_duration()
    for delay in (0, 0.001, 0.003, 0.01, 0.03):
        for coroutine in (sandbox.run(["sleep", duration]), sandbox.start()):
            task = asyncio.create_task(coroutine)
            await asyncio.sleep(delay)
            task.cancel()
            await asyncio.wait([task])
    del task, coroutine
    async with asyncio.timeout(TEST_TIMEOUT):
        while is_sleeping(duration) or await AsyncSession.list_all():
            await asyncio.sleep(0.02)


async def test_cancelled_wait_loses_no_output(sandbox: AsyncSandbox) -> None:
    async with await sandbox.spawn("echo first; cat", stdin=True) as process:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(process.wait(), 0.1)
        process.send_stdin("second\n")
        process.close_stdin()
        results = await asyncio.gather(process.wait(), process.wait())
    assert [result.stdout for result in results] == ["first\nsecond\n"] * 2


async def test_continuous_output_does_not_starve_the_loop(sandbox: AsyncSandbox) -> None:
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(sandbox.run(["yes"], max_output=0), 0.2)


async def test_concurrent_sessions_are_separate(sandbox: AsyncSandbox) -> None:
    sessions = await asyncio.gather(*(sandbox.start() for _ in range(20)))
    await asyncio.gather(*(session.run(f"echo {index} >/tmp/index") for index, session in enumerate(sessions)))
    results = await asyncio.gather(*(session.run("cat /tmp/index") for session in sessions))
    await asyncio.gather(*(session.stop() for session in sessions))
    assert [int(result.stdout) for result in results] == list(range(20))


async def test_stopping_a_session_loses_its_command(sandbox: AsyncSandbox) -> None:
    session = await sandbox.start()
    process = await session.spawn(["sleep", "600"])
    await session.stop()
    with pytest.raises(ravelin.LostError):
        await process.wait()
