"""A command's result, and its report."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar

from ._errors import CommandError, CommandTimeoutError

Outcome: TypeAlias = Literal["exited", "signaled", "timeout", "out-of-memory", "exec-failed"]

_T = TypeVar("_T")


def convert_record(record_class: type[_T], record: Mapping[str, Any]) -> _T:
    """Builds the dataclass `record_class` from the keys of `record` that it declares. Lists become tuples."""
    names = {declared.name for declared in fields(record_class)}  # type: ignore[arg-type]
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in record.items()}
    return record_class(**{name: value for name, value in values.items() if name in names})


@dataclass(frozen=True)
class Denial:
    """An operation that the sandbox denied, the rule that denied it, and what would allow it."""

    operation: str
    path: str
    rule: str
    remedy: str


@dataclass(frozen=True)
class Layers:
    """The mechanisms that the kernel confirmed."""

    namespaces: tuple[str, ...]
    landlock: int | None
    seccomp: bool
    no_new_privs: bool
    cgroup: tuple[str, ...]
    broker: tuple[str, ...]


@dataclass(frozen=True)
class Usage:
    """A command's resource usage."""

    wall_seconds: float
    user_seconds: float
    system_seconds: float
    max_rss_bytes: int


@dataclass(frozen=True)
class PublishedPort:
    """A port of the sandbox's loopback, and its port on the host's."""

    port: int
    host_port: int
    allows_all_users: bool


@dataclass(frozen=True)
class OverlaySummary:
    """An overlay after a command. `changed_paths` has the first 10,000, or is `None` on an error."""

    name: str
    changed_paths: tuple[str, ...] | None
    change_count: int | None


@dataclass(frozen=True)
class Report:
    """What `ravelin run --report` writes.

    `denials` is `None` if none was recorded but the kernel may have denied an access that Ravelin cannot observe.
    """

    version: int
    outcome: Outcome
    code: int
    signal: int | None
    reason: str | None
    via: str
    kind: str | None
    layers: Layers
    warnings: tuple[str, ...]
    denials: tuple[Denial, ...] | None
    masking_count: int
    usage: Usage
    ports: tuple[PublishedPort, ...] = ()
    overlay: OverlaySummary | None = None

    @staticmethod
    def from_json(text: str) -> Report:
        """Parses the report of a command that was neither refused nor lost."""
        record = json.loads(text)
        for key, record_class in (("layers", Layers), ("usage", Usage), ("overlay", OverlaySummary)):
            if record.get(key) is not None:
                record[key] = convert_record(record_class, record[key])
        for key, item_class in (("denials", Denial), ("ports", PublishedPort)):
            if record.get(key) is not None:
                record[key] = [convert_record(item_class, item) for item in record[key]]
        return convert_record(Report, record)


@dataclass(frozen=True)
class Result:
    """A finished command.

    `exit_code` is that of `ravelin run`, so use `outcome` to tell a timeout from a command that exited with 124.
    `notes` say how the sandbox may have caused a failure, and which rule would help.
    """

    exit_code: int
    outcome: Outcome
    stdout_bytes: bytes
    stderr_bytes: bytes
    stdout_truncated: bool
    stderr_truncated: bool
    report_json: str = field(repr=False)
    notes: tuple[str, ...]

    @cached_property
    def stdout(self) -> str:
        """Standard output or the terminal's output, as UTF-8. Invalid bytes become U+FFFD."""
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        """Standard error, decoded as `stdout` is."""
        return self.stderr_bytes.decode(errors="replace")

    @cached_property
    def report(self) -> Report:
        """`report_json`, parsed."""
        return Report.from_json(self.report_json)

    @property
    def denials(self) -> tuple[Denial, ...]:
        """The denied operations that were recorded."""
        return self.report.denials or ()

    def raise_for_status(self) -> None:
        """Raises `CommandError` unless the command exited with 0."""
        if self.exit_code != 0:
            raise (CommandTimeoutError if self.outcome == "timeout" else CommandError)(self)
