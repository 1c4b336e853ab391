"""A backend for LangChain's deepagents."""

from __future__ import annotations

import errno
import posixpath

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from ravelin import CommandOptions, InvalidRequestError, Result, Session

from ._notes import append_notes

_NOT_EXECUTABLE_CODE = 126
_ERROR_NAMES = {
    errno.ENOENT: "file_not_found",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: "invalid_path",
    errno.ENAMETOOLONG: "invalid_path",
    errno.ELOOP: "invalid_path",
}


def _get_error_name(error: OSError) -> str:
    if isinstance(error, PermissionError):
        return "permission_denied"
    return _ERROR_NAMES.get(error.errno or 0, str(error))


def _is_valid_path(path: str) -> bool:
    return posixpath.isabs(path) and "\0" not in path


def _convert_result(result: Result) -> ExecuteResponse:
    return ExecuteResponse(append_notes(result.stdout, result), result.exit_code, result.stdout_truncated)


def _convert_error(error: InvalidRequestError) -> ExecuteResponse:
    # A model can cause this, with a NUL byte or by removing the working directory, so it must not end the run.
    return ExecuteResponse(f"ravelin: {error}\n", _NOT_EXECUTABLE_CODE)


class RavelinSandbox(BaseSandbox):
    """Runs an agent's commands and file tools in `session`, which the caller starts and stops.

    `timeout` is in seconds, for a call that sets none. `max_output` is in bytes.
    """

    def __init__(self, session: Session, *, timeout: float | None = 120, max_output: int = 10 << 20) -> None:
        self.session = session
        self._timeout = timeout
        self._max_output = max_output

    @property
    def id(self) -> str:
        return self.session.name

    def _build_options(self, timeout: int | None) -> CommandOptions:
        # In deepagents, a timeout of 0 disables it.
        effective_timeout = self._timeout if timeout is None else timeout or None
        return {"timeout": effective_timeout, "max_output": self._max_output, "merge_stderr": True}

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        try:
            return _convert_result(self.session.run(command, **self._build_options(timeout)))
        except InvalidRequestError as error:
            return _convert_error(error)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        try:
            return _convert_result(await self.session.to_async().run(command, **self._build_options(timeout)))
        except InvalidRequestError as error:
            return _convert_error(error)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload_file(path, contents) for path, contents in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download_file(path) for path in paths]

    def _upload_file(self, path: str, contents: bytes) -> FileUploadResponse:
        if not _is_valid_path(path):
            return FileUploadResponse(path, error="invalid_path")
        try:
            self.session.files.write(path, contents)
        except OSError as error:
            return FileUploadResponse(path, error=_get_error_name(error))
        return FileUploadResponse(path)

    def _download_file(self, path: str) -> FileDownloadResponse:
        if not _is_valid_path(path):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            return FileDownloadResponse(path, self.session.files.read(path))
        except OSError as error:
            return FileDownloadResponse(path, error=_get_error_name(error))
