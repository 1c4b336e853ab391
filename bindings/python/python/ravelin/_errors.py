"""The exceptions. File operations raise `OSError` and its subclasses instead."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._report import Result


class RavelinError(Exception):
    """The base class of Ravelin's exceptions."""


class RefusedError(RavelinError):
    """The request was rejected, and nothing ran."""


class ExceedsPolicyError(RefusedError):
    """A rule exceeds the machine's policy."""


class UnauthorizedError(RefusedError):
    """The policy does not allow this caller, or the machine is of another kind."""


class UntrustedError(RefusedError):
    """The helper does not trust this machine."""


class InvalidRequestError(RefusedError):
    """A rule or an argument is malformed, or names something that does not exist."""


class UnsupportedError(RefusedError):
    """The host or the backend cannot enforce a rule."""


class TryAgainError(RefusedError):
    """A transient condition, such as a quota or a stopped helper."""


class SetupFailedError(RefusedError):
    """A system call failed while the sandbox was being created."""


class SessionGoneError(RefusedError):
    """The session has terminated, or never existed."""


class SessionExistsError(RefusedError):
    """Another session has this name."""


class ConflictError(RefusedError):
    """The host has changed `paths` too, so an overlay was not applied or undone."""

    def __init__(self, message: str, paths: Sequence[Path] = ()) -> None:
        super().__init__(message)
        self.paths = tuple(paths)


class LostError(RavelinError):
    """Contact with the sandbox was lost. The command may have run, and has been terminated."""


class CommandError(RavelinError):
    """A command that was run with `check=True` failed."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        lines = [f"the command failed with exit code {self.result.exit_code}"]
        lines += self.result.stderr[-2000:].splitlines()
        return "\n".join([*lines, *self.result.notes])


class CommandTimeoutError(CommandError, TimeoutError):
    """A command that was run with `check=True` timed out."""


_ERROR_CLASSES: dict[str, type[RavelinError]] = {
    "exceeds-policy": ExceedsPolicyError,
    "unauthorized": UnauthorizedError,
    "untrusted": UntrustedError,
    "invalid-request": InvalidRequestError,
    "unsupported": UnsupportedError,
    "try-again": TryAgainError,
    "setup-failed": SetupFailedError,
    "session-gone": SessionGoneError,
    "session-exists": SessionExistsError,
    "lost": LostError,
}


def create_error(name: str, message: str) -> RavelinError:
    """Returns the exception for the library's error category `name`."""
    return _ERROR_CLASSES.get(name, RavelinError)(message)


def create_file_error(kind: str, error_number: int, message: str, path: str) -> OSError:
    """Returns the `OSError` subclass for `error_number`. A denial is a `PermissionError` even if that is `EROFS`."""
    return (PermissionError if kind == "denied" else OSError)(error_number, message, path)
