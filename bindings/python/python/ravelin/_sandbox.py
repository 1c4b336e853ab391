"""A sandbox's rules."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, TypeAlias

from . import _native
from ._command import CommandSpec, StrPath
from ._runner import AsyncRunner, Runner
from ._session import AsyncSession, Session
from ._waiting import await_task, wait_for_task

if TYPE_CHECKING:
    from typing_extensions import Self

RuleValue: TypeAlias = StrPath | bool | float | timedelta | Iterable[StrPath | int] | Mapping[str, StrPath] | None
"""The value of a `--config` key. `None` leaves the key unset."""


def _convert_to_json(value: object) -> object:
    if isinstance(value, os.PathLike | bytes):
        return os.fsdecode(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"a rule cannot have a value of type {type(value).__name__}")


def _serialize_rules(rules: Mapping[str, RuleValue]) -> str:
    return json.dumps(rules, default=_convert_to_json, allow_nan=False)


def copy_rules(rules: Mapping[str, RuleValue]) -> dict[str, RuleValue]:
    """Returns `rules` as JSON values, for repeated use. An iterator would be empty the second time."""
    return dict(json.loads(_serialize_rules(rules)))


def _build_handle(rules: Mapping[str, RuleValue], writes_current_directory: bool) -> _native.Sandbox:
    return _native.Sandbox.from_json(_serialize_rules(rules), writes_current_directory)


class _BaseSandbox:
    def __init__(self, **rules: RuleValue) -> None:
        self._handle = _build_handle(rules, False)

    @classmethod
    def for_current_directory(cls, **rules: RuleValue) -> Self:
        """Also grants write access to the current directory, as `ravelin run` does by default.

        Commands are refused if that is `/`, the home directory or a system directory.
        """
        return cls._from_handle(_build_handle(rules, True))

    @classmethod
    def from_config_file(cls, path: StrPath) -> Self:
        """Reads the rules from a file, as `--config` does."""
        return cls._from_handle(_native.Sandbox.from_config_file(path))

    @classmethod
    def _from_handle(cls, handle: _native.Sandbox) -> Self:
        sandbox = cls.__new__(cls)
        sandbox._handle = handle
        return sandbox

    def _start_session(self, name: str | None, is_detached: bool) -> _native.Task[_native.Session]:
        return self._handle.start_session(f"python-{secrets.token_hex(8)}" if name is None else name, is_detached)


class Sandbox(_BaseSandbox, Runner):
    """A set of rules. `run` and `spawn` give each command a new sandbox, and `start` creates one that persists.

    The keyword arguments are the keys of `ravelin run --config`, such as `write`, `read`, `deny`, `net`, `secret`,
    `env`, `cwd`, `timeout`, `memory`, `overlay` and `image`. With none, a command can read the system's directories
    and write a private `/tmp` and home, and has no network.
    """

    def _start_process(self, spec: CommandSpec) -> _native.Process:
        return wait_for_task(self._handle.start_process(spec))

    def start(self, name: str | None = None, *, detached: bool = False) -> Session:
        """Starts a session. Unless it is `detached`, it terminates when the handle is dropped or this process exits."""
        return Session(wait_for_task(self._start_session(name, detached)))


class AsyncSandbox(_BaseSandbox, AsyncRunner):
    """`Sandbox` for asyncio."""

    def _start_process(self, spec: CommandSpec) -> _native.Task[_native.Process]:
        return self._handle.start_process(spec)

    async def start(self, name: str | None = None, *, detached: bool = False) -> AsyncSession:
        """See `Sandbox.start`."""
        return AsyncSession(await await_task(self._start_session(name, detached)))
