"""The arguments that describe a command."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypedDict

StrPath: TypeAlias = str | os.PathLike[str]
Command: TypeAlias = str | Sequence[StrPath]
"""A list is the program and its arguments. A string is a script for `bash -c`."""
Data: TypeAlias = str | bytes | bytearray | memoryview

_DEFAULT_TERMINAL_SIZE = (24, 80)


class CommandOptions(TypedDict, total=False):
    """The keyword arguments that `run`, `spawn` and `spawn_detached` share."""

    env: Mapping[str, str] | None
    """Variables that are added to the sandbox's."""
    cwd: StrPath | None
    """The working directory. A relative path starts at this process's."""
    timeout: float | None
    """Seconds after which the command and its descendants are terminated. The default is the sandbox's."""
    max_output: int | None
    """How many bytes of each stream the result keeps. The default is 256 MiB."""
    merge_stderr: bool
    """Sends standard error to standard output, as `2>&1` does."""
    pty: bool | tuple[int, int]
    """Runs the command on a terminal of this many rows and columns. `True` is 24 by 80."""


class CommandSpec(NamedTuple):
    """A command, as the extension module takes it."""

    program: str
    arguments: list[str]
    env: list[tuple[str, str]]
    cwd: StrPath | None
    timeout: float | None
    max_output: int | None
    merges_stderr: bool
    terminal_size: tuple[int, int] | None
    opens_stdin: bool


def build_spec(command: Command, options: CommandOptions, opens_stdin: bool = False) -> CommandSpec:
    if unknown_names := options.keys() - CommandOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown_names)!r}")
    argv = ["bash", "-c", command] if isinstance(command, str) else [os.fsdecode(item) for item in command]
    if not argv:
        raise ValueError("command must not be an empty list")
    pty = options.get("pty", False)
    return CommandSpec(
        argv[0],
        argv[1:],
        list((options.get("env") or {}).items()),
        options.get("cwd"),
        options.get("timeout"),
        options.get("max_output"),
        options.get("merge_stderr", False),
        _DEFAULT_TERMINAL_SIZE if pty is True else pty or None,
        opens_stdin,
    )


def encode_data(data: Data) -> bytes:
    """Returns `data` as bytes. A string is encoded as UTF-8."""
    if isinstance(data, bytes):
        return data
    return data.encode() if isinstance(data, str) else memoryview(data).tobytes()
