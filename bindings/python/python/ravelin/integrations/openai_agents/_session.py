"""One of the SDK's sessions."""

from __future__ import annotations

import asyncio
import io
import os
import shlex
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from agents.sandbox import errors
from agents.sandbox.session import BaseSandboxSession, SandboxSessionState, pty_types
from agents.sandbox.session.tar_workspace import validate_workspace_tar_for_extraction, workspace_tar_exclude_args
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User
from agents.sandbox.util.tar_utils import UnsafeTarMemberError

from ravelin import AsyncSandbox, AsyncSession, RavelinError, RuleValue

from .._notes import format_notes
from ._interactive import InteractiveCommand

_CHUNK_BYTES = 1 << 20
# The SDK keeps an archive in memory, and one sparse file in the workspace can make it any size.
_MAX_ARCHIVE_BYTES = 2 << 30


class RavelinSandboxSessionState(SandboxSessionState):
    """The SDK's own state. The rules and the host's paths are the client's."""

    type: Literal["ravelin"] = "ravelin"


def _extend_rule(value: RuleValue, items: Iterable[str]) -> list[str | os.PathLike[str] | int]:
    if isinstance(value, str | os.PathLike | int):
        return [value, *items]
    return [*value, *items] if isinstance(value, Iterable) else list(items)


def _format_mount(source: str, target: str, is_read_only: bool = False) -> str:
    # The rule is split at its last colon, so one in `target` would change the source.
    if ":" in target:
        raise ValueError(f"cannot mount at {target!r}: a path in the manifest must not contain a colon")
    return f"{source}:{target}:{'ro' if is_read_only else 'rw'}"


def _check_user(user: str | User | None) -> None:
    if user is not None:
        raise ValueError(f"cannot run as {user!r}: a Ravelin sandbox has one user")


class RavelinSandboxSession(BaseSandboxSession):
    """Created by `RavelinSandboxClient`."""

    state: RavelinSandboxSessionState
    # The manifest's root is not a path of the host.
    _uses_remote_path_validation = True

    def __init__(
        self, state: RavelinSandboxSessionState, rules: Mapping[str, RuleValue], workspace: str | None
    ) -> None:
        self.state = state
        self._rules = rules
        self._workspace = workspace
        self._temporary_directory: tempfile.TemporaryDirectory[str] | None = None
        self._session: AsyncSession | None = None
        self._commands: dict[int, InteractiveCommand] = {}

    @property
    def session(self) -> AsyncSession:
        """The Ravelin session, between `start` and `shutdown`."""
        if self._session is None:
            raise RavelinError("the sandbox session is not started")
        return self._session

    def continue_from(self, previous: RavelinSandboxSession | None) -> None:
        """Takes over what remains of `previous`, which had the same state."""
        if previous is not None:
            self._temporary_directory = previous._temporary_directory
            self._session = previous._session
        has_files = self._workspace is not None or self._temporary_directory is not None
        self._set_start_state_preserved(has_files, system=self._session is not None)

    async def delete(self) -> None:
        """Stops the session and removes a temporary workspace."""
        await self.shutdown()
        if self._temporary_directory is not None:
            await asyncio.to_thread(self._temporary_directory.cleanup)

    async def running(self) -> bool:
        return self._session is not None and await self._session.is_running()

    async def _ensure_backend_started(self) -> None:
        if await self.running():
            return
        manifest = self.state.manifest
        mounts = [_format_mount(self._get_host_directory(), manifest.root)]
        # The SDK removes host_path from serialized state, so only a trusted manifest grants a path of the host.
        for grant in manifest.extra_path_grants:
            if grant.host_path is not None:
                mounts.append(_format_mount(grant.host_path, grant.path, grant.read_only))
        ports = [f"0:{port}" for port in self.state.exposed_ports]
        rules = {
            **self._rules,
            "cwd": manifest.root,
            "mount": _extend_rule(self._rules.get("mount"), mounts),
            "publish": _extend_rule(self._rules.get("publish"), ports),
        }
        self._session = await AsyncSandbox(**rules).start()

    def _get_host_directory(self) -> str:
        if self._workspace is not None:
            return self._workspace
        if self._temporary_directory is None:
            self._temporary_directory = tempfile.TemporaryDirectory(prefix="ravelin-workspace-")
        return self._temporary_directory.name

    async def _after_start_failed(self) -> None:
        await self._shutdown_backend()

    async def _shutdown_backend(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.stop()

    async def _persist_snapshot(self) -> None:
        if self._workspace is None:
            await super()._persist_snapshot()

    async def _restore_snapshot_into_workspace_on_resume(self) -> None:
        # A restore first empties the workspace, which would discard the user's own changes.
        if self._workspace is None:
            await super()._restore_snapshot_into_workspace_on_resume()

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        return ExposedPortEndpoint(host="127.0.0.1", port=(await self.session.list_ports())[port])

    def _prepare_exec_command(
        self, *command: str | Path, shell: bool | list[str], user: str | User | None
    ) -> list[str]:
        _check_user(user)
        return super()._prepare_exec_command(*command, shell=shell, user=None)

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        env = await self.state.manifest.environment.resolve()
        try:
            result = await self.session.run(command, env=env, timeout=None if timeout is None else max(timeout, 0.001))
        except RavelinError as error:
            raise errors.ExecTransportError(command=command, cause=error, message=str(error)) from error
        if result.outcome == "timeout":
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        if result.stdout_truncated or result.stderr_truncated:
            raise errors.ExecTransportError(command=command, message="the output is over 256 MiB", retryable=False)
        stderr = result.stderr_bytes + format_notes(result, result.stderr).encode()
        return ExecResult(stdout=result.stdout_bytes, stderr=stderr, exit_code=result.exit_code)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        _check_user(user)
        return io.BytesIO(await self._read_bounded(path, max_bytes=None))

    async def _read_bounded(self, path: Path, *, max_bytes: int | None) -> bytes:
        """Returns the first `max_bytes` of the file, or all of it."""
        sandbox_path = await self._validate_path_access(path)
        try:
            if max_bytes is None:
                return await self.session.files.read(sandbox_path)
            contents = bytearray()
            async with await self.session.files.open_reader(sandbox_path) as reader:
                while chunk := await reader.read(max_bytes - len(contents)):
                    contents += chunk
            return bytes(contents)
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except (OSError, RavelinError) as error:
            raise errors.WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        _check_user(user)
        stream = coerce_write_payload(path=path, data=data).stream
        sandbox_path = await self._validate_path_access(path, for_write=True)
        chunk = stream.read(_CHUNK_BYTES)
        try:
            async with await self.session.files.open_writer(sandbox_path) as writer:
                while chunk:
                    await writer.write(chunk)
                    chunk = stream.read(_CHUNK_BYTES)
        except (OSError, RavelinError) as error:
            raise errors.WorkspaceArchiveWriteError(path=path, cause=error, message=str(error)) from error

    async def persist_workspace(self) -> io.IOBase:
        # tar runs inside the sandbox, so the archive has no denied file.
        root = self._workspace_root_path()
        excludes = shlex.split(" ".join(workspace_tar_exclude_args(self)))
        command = ["tar", *excludes, "-C", str(root), "-cf", "-", "."]
        archive = io.BytesIO()
        try:
            async with await self.session.spawn(command, max_output=_CHUNK_BYTES) as process:
                async for chunk in process:
                    if chunk.stream == "stdout":
                        archive.write(chunk.data)
                    if archive.tell() > _MAX_ARCHIVE_BYTES:
                        raise RavelinError(f"the archive of {root} is over {_MAX_ARCHIVE_BYTES} bytes")
                (await process.wait()).raise_for_status()
        except RavelinError as error:
            raise errors.WorkspaceArchiveReadError(path=root, cause=error) from error
        archive.seek(0)
        return archive

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root = self._workspace_root_path()
        archive = coerce_write_payload(path=root, data=data).stream.read()
        try:
            if validate_workspace_tar_for_extraction(archive, protected=self._mount_relpaths_within_workspace()):
                await self.session.run(["tar", "-C", root, "-xf", "-"], stdin=archive, check=True)
        except (UnsafeTarMemberError, RavelinError) as error:
            raise errors.WorkspaceArchiveWriteError(path=root, cause=error, message=str(error)) from error

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> pty_types.PtyExecUpdate:
        argv = self._prepare_exec_command(*command, shell=shell, user=user)
        env = await self.state.manifest.environment.resolve()
        await self._prune_commands()
        try:
            process = await self.session.spawn(argv, env=env, pty=tty, merge_stderr=True, max_output=0)
        except RavelinError as error:
            raise errors.ExecTransportError(command=command, cause=error, message=str(error)) from error
        process_id = pty_types.allocate_pty_process_id(set(self._commands))
        self._commands[process_id] = InteractiveCommand(process_id, process, tty)
        yield_time_ms = pty_types.clamp_pty_yield_time_ms(10_000 if yield_time_s is None else int(yield_time_s * 1000))
        return await self._poll_command(self._commands[process_id], yield_time_ms, max_output_tokens)

    async def pty_write_stdin(
        self, *, session_id: int, chars: str, yield_time_s: float | None = None, max_output_tokens: int | None = None
    ) -> pty_types.PtyExecUpdate:
        command = self._resolve_pty_session_entry(pty_processes=self._commands, session_id=session_id, chars=chars)
        if chars:
            command.send_input(chars)
        yield_time_ms = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=int((yield_time_s or 0) * 1000), input_empty=not chars
        )
        return await self._poll_command(command, yield_time_ms, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        while self._commands:
            await self._commands.popitem()[1].terminate()

    async def _poll_command(
        self, command: InteractiveCommand, yield_time_ms: int, max_output_tokens: int | None
    ) -> pty_types.PtyExecUpdate:
        update = await command.poll(yield_time_ms, max_output_tokens)
        if update.process_id is None:
            self._commands.pop(command.process_id, None)
        return update

    async def _prune_commands(self) -> None:
        """Makes room for one more command, as the SDK's own backends do."""
        if len(self._commands) >= pty_types.PTY_PROCESSES_MAX:
            usage = [
                (command.process_id, command.last_used, command.has_exited()) for command in self._commands.values()
            ]
            if (process_id := pty_types.process_id_to_prune_from_meta(usage)) is not None:
                await self._commands.pop(process_id).terminate()
