"""Sessions: sandboxes that persist between commands."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from . import _native
from ._command import Command, CommandOptions, CommandSpec, build_spec
from ._detached import AsyncDetachedCommand, DetachedCommand, DetachedInfo
from ._errors import SessionGoneError
from ._files import AsyncFiles, Files
from ._runner import AsyncRunner, Runner
from ._waiting import await_task, wait_for_task

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class SessionInfo(NamedTuple):
    """A running session. `command_count` is the number of commands that are running in it."""

    name: str
    via: str
    age_seconds: float
    command_count: int


class _BaseSession:
    def __init__(self, handle: _native.Session) -> None:
        self._handle = handle

    @classmethod
    def connect(cls, name: str) -> Self:
        """Returns a handle to this user's session `name`. An unknown name is reported on first use."""
        return cls(_native.Session.open(name))

    @property
    def name(self) -> str:
        """The name that `ravelin ps` lists."""
        return self._handle.name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


class Session(_BaseSession, Runner):
    """A sandbox whose commands share files, loopback and background processes. Leaving its `with` block stops it."""

    def __init__(self, handle: _native.Session) -> None:
        super().__init__(handle)
        self.files = Files(handle)

    def _start_process(self, spec: CommandSpec) -> _native.Process:
        return self._handle.start_process_blocking(spec)

    def to_async(self) -> AsyncSession:
        """Returns the same session, for asyncio."""
        return AsyncSession(self._handle)

    @staticmethod
    def list_all() -> list[SessionInfo]:
        """Lists this user's sessions, by name."""
        return [SessionInfo(*fields) for fields in wait_for_task(_native.Session.list())]

    def is_running(self) -> bool:
        """Whether the session accepts commands."""
        with suppress(SessionGoneError):
            return wait_for_task(self._handle.is_running())
        return False

    def spawn_detached(self, command: Command, **options: Unpack[CommandOptions]) -> DetachedCommand:
        """Starts `command` with no client attached. Its log keeps the last `max_output` bytes."""
        return DetachedCommand(wait_for_task(self._handle.spawn_detached(build_spec(command, options))))

    def get_detached(self, command_id: int) -> DetachedCommand:
        """Returns a handle to a detached command."""
        return DetachedCommand(self._handle.get_detached(command_id))

    def list_detached(self) -> list[DetachedInfo]:
        """Lists the detached commands."""
        return [DetachedInfo(*fields) for fields in wait_for_task(self._handle.list_detached())]

    def allow_host(self, rule: str) -> None:
        """Adds a `net` rule. The sandbox needs `allow_additions=True`, or some network rule."""
        wait_for_task(self._handle.add_net(rule))

    def publish_port(self, port: int, host_port: int = 0, *, all_users: bool = False) -> int:
        """Publishes `port` on the host's loopback, and returns the port there. A `host_port` of 0 picks a free one.

        The sandbox needs `allow_additions=True`, or some network rule.
        """
        return wait_for_task(self._handle.add_port(port, host_port, all_users))

    def list_ports(self) -> dict[int, int]:
        """Maps each published port to its port on the host."""
        return dict(wait_for_task(self._handle.list_ports()))

    def stop(self) -> None:
        """Terminates the session and its processes. Does nothing if it has already terminated."""
        try:
            with suppress(SessionGoneError):
                wait_for_task(self._handle.stop())
        finally:
            self._handle.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class AsyncSession(_BaseSession, AsyncRunner):
    """`Session` for asyncio."""

    def __init__(self, handle: _native.Session) -> None:
        super().__init__(handle)
        self.files = AsyncFiles(handle)

    def _start_process(self, spec: CommandSpec) -> _native.Task[_native.Process]:
        return self._handle.start_process(spec)

    @staticmethod
    async def list_all() -> list[SessionInfo]:
        """See `Session.list_all`."""
        return [SessionInfo(*fields) for fields in await await_task(_native.Session.list())]

    async def is_running(self) -> bool:
        """See `Session.is_running`."""
        with suppress(SessionGoneError):
            return await await_task(self._handle.is_running())
        return False

    async def spawn_detached(self, command: Command, **options: Unpack[CommandOptions]) -> AsyncDetachedCommand:
        """See `Session.spawn_detached`."""
        return AsyncDetachedCommand(await await_task(self._handle.spawn_detached(build_spec(command, options))))

    def get_detached(self, command_id: int) -> AsyncDetachedCommand:
        """See `Session.get_detached`."""
        return AsyncDetachedCommand(self._handle.get_detached(command_id))

    async def list_detached(self) -> list[DetachedInfo]:
        """See `Session.list_detached`."""
        return [DetachedInfo(*fields) for fields in await await_task(self._handle.list_detached())]

    async def allow_host(self, rule: str) -> None:
        """See `Session.allow_host`."""
        await await_task(self._handle.add_net(rule))

    async def publish_port(self, port: int, host_port: int = 0, *, all_users: bool = False) -> int:
        """See `Session.publish_port`."""
        return await await_task(self._handle.add_port(port, host_port, all_users))

    async def list_ports(self) -> dict[int, int]:
        """See `Session.list_ports`."""
        return dict(await await_task(self._handle.list_ports()))

    async def stop(self) -> None:
        """See `Session.stop`."""
        try:
            with suppress(SessionGoneError):
                await await_task(self._handle.stop())
        finally:
            self._handle.release()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()
