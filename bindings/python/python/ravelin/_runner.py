"""`run` and `spawn`, which sandboxes and sessions share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from . import _native
from ._command import Command, CommandOptions, CommandSpec, Data, build_spec
from ._process import AsyncProcess, OutputCallback, Process
from ._report import Result
from ._waiting import await_task

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Runner(ABC):
    @abstractmethod
    def _start_process(self, spec: CommandSpec) -> _native.Process: ...

    def spawn(self, command: Command, *, stdin: bool = False, **options: Unpack[CommandOptions]) -> Process:
        """Starts `command`. With `stdin` or `pty`, it takes input from `Process.send_stdin`."""
        return Process(self._start_process(build_spec(command, options, stdin)))

    def run(
        self,
        command: Command,
        *,
        stdin: Data | None = None,
        on_stdout: OutputCallback | None = None,
        on_stderr: OutputCallback | None = None,
        check: bool = False,
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Runs `command` with the input `stdin`, and waits for it to exit.

        A failure or a timeout is a `Result` unless `check` is set. An exception such as `KeyboardInterrupt` kills the
        command and its descendants.
        """
        with self.spawn(command, stdin=stdin is not None, **options) as process:
            if stdin is not None:
                process.send_stdin(stdin)
                process.close_stdin()
            result = process.wait(on_stdout=on_stdout, on_stderr=on_stderr)
        if check:
            result.raise_for_status()
        return result


class AsyncRunner(ABC):
    @abstractmethod
    def _start_process(self, spec: CommandSpec) -> _native.Task[_native.Process]: ...

    async def spawn(self, command: Command, *, stdin: bool = False, **options: Unpack[CommandOptions]) -> AsyncProcess:
        """Starts `command`. With `stdin` or `pty`, it takes input from `AsyncProcess.send_stdin`."""
        return AsyncProcess(await await_task(self._start_process(build_spec(command, options, stdin))))

    async def run(
        self,
        command: Command,
        *,
        stdin: Data | None = None,
        on_stdout: OutputCallback | None = None,
        on_stderr: OutputCallback | None = None,
        check: bool = False,
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Runs `command` with the input `stdin`, and waits for it to exit.

        A failure or a timeout is a `Result` unless `check` is set. Cancellation kills the command and its descendants.
        """
        async with await self.spawn(command, stdin=stdin is not None, **options) as process:
            if stdin is not None:
                process.send_stdin(stdin)
                process.close_stdin()
            result = await process.wait(on_stdout=on_stdout, on_stderr=on_stderr)
        if check:
            result.raise_for_status()
        return result
