"""The sandbox environment `ravelin` for Inspect, which finds it through an entry point."""

from __future__ import annotations

import errno
import json
import posixpath
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel, ConfigDict, model_validator

from ravelin import AsyncSandbox, AsyncSession, InvalidRequestError, LostError, SessionGoneError
from ravelin._sandbox import copy_rules

from ._notes import append_notes

# Prints the directory that a sample starts in, the uid and the user's name.
_PROBE_SCRIPT = "[ -w . ] || cd; pwd; id -u; id -un || true"
_NOT_EXECUTABLE_CODE = 126


class RavelinConfig(BaseModel):
    """A sandbox's rules. The fields are the keyword arguments of `ravelin.Sandbox`."""

    model_config = ConfigDict(extra="allow", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _copy_rules(cls, rules: Any) -> Any:
        return copy_rules(rules) if isinstance(rules, dict) else rules

    def __hash__(self) -> int:
        return hash(json.dumps(self.model_dump(mode="json"), sort_keys=True))


def _build_sandbox(config: SandboxEnvironmentConfigType | None) -> AsyncSandbox:
    if isinstance(config, str):
        return AsyncSandbox.from_config_file(config)
    if config is not None and not isinstance(config, RavelinConfig):
        raise TypeError(f"config must be a RavelinConfig or the path of a TOML file, not {type(config).__name__}")
    return AsyncSandbox(**({} if config is None else config.model_dump()))


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (SessionGoneError, LostError) as error:
        raise SandboxUnavailableError(str(error)) from error


@sandboxenv(name="ravelin")
class RavelinSandboxEnvironment(SandboxEnvironment):
    """One session for each sample."""

    def __init__(self, session: AsyncSession, directory: str, user_names: frozenset[str]) -> None:
        super().__init__()
        self.session = session
        self._directory = directory
        self._user_names = user_names

    @classmethod
    def config_files(cls) -> list[str]:
        return ["ravelin.toml"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return RavelinConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        # A malformed rule fails the task once, and not each sample.
        _build_sandbox(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        session = await _build_sandbox(config).start()
        try:
            directory, *user_names = (await session.run(["sh", "-c", _PROBE_SCRIPT], check=True)).stdout.splitlines()
        except BaseException:
            await session.stop()
            raise
        return {"default": cls(session, directory, frozenset(user_names))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                await environment.as_type(cls).session.stop()

    def default_polling_interval(self) -> float:
        return 0.2

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        self._check_user(user)
        command = ["ravelin", "exec", self.session.name, "--cwd", self._directory, "--", "bash"]
        return SandboxConnection(type="ravelin", command=shlex.join(command))

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        self._check_user(user)
        max_output = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        directory = self._resolve_path(cwd) if cwd else self._directory
        try:
            with _translate_errors():
                result = await self.session.run(
                    cmd, stdin=input, cwd=directory, env=env, timeout=timeout, max_output=max_output
                )
        except InvalidRequestError as error:
            # A model can cause this, for example by removing the directory, so it must not fail the sample.
            return ExecResult(False, _NOT_EXECUTABLE_CODE, "", f"ravelin: {error}\n")
        if result.outcome == "timeout":
            output = result.stdout + result.stderr
            raise SandboxTimeoutError(f"Command timed out after {timeout} seconds", output or None, reason="command")
        if result.outcome == "exec-failed" and result.exit_code == _NOT_EXECUTABLE_CODE:
            raise PermissionError(errno.EACCES, result.report.reason, cmd[0])
        if result.stdout_truncated or result.stderr_truncated:
            limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(limit, result.stdout + result.stderr)
        return ExecResult(result.exit_code == 0, result.exit_code, result.stdout, append_notes(result.stderr, result))

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        self._check_user(user)
        with _translate_errors():
            await self.session.files.write(self._resolve_path(file), contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        self._check_user(user)
        max_bytes = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with _translate_errors():
                contents = await self.session.files.read(self._resolve_path(file), max_bytes=max_bytes)
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from error
            raise
        return contents.decode() if text else contents

    def _resolve_path(self, path: str) -> str:
        return posixpath.join(self._directory, path)

    def _check_user(self, user: str | None) -> None:
        if user is not None and user not in self._user_names:
            raise SandboxUserUnsupportedError(
                f"cannot run as {user!r}: a Ravelin sandbox has one user, which is root with `image` and `root`"
            )
