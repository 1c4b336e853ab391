"""Run an agent's commands in a Linux sandbox.

>>> with Sandbox(write=["."], deny=[".env"]).start() as session:
...     result = session.run(["pytest", "-q"], timeout=60)
"""

from . import _native
from ._command import CommandOptions
from ._detached import AsyncDetachedCommand, DetachedCommand, DetachedInfo, LogChunk
from ._errors import (
    CommandError,
    CommandTimeoutError,
    ConflictError,
    ExceedsPolicyError,
    InvalidRequestError,
    LostError,
    RavelinError,
    RefusedError,
    SessionExistsError,
    SessionGoneError,
    SetupFailedError,
    TryAgainError,
    UnauthorizedError,
    UnsupportedError,
    UntrustedError,
)
from ._file_streams import AsyncFileReader, AsyncFileWriter
from ._files import AsyncFiles, FileInfo, Files
from ._images import AsyncImageCache, ImageCache, ImageInfo
from ._overlay import AsyncOverlay, Change, Overlay, OverlayInfo
from ._process import AsyncProcess, Chunk, Process
from ._programs import find_program_directory
from ._report import Denial, Layers, Outcome, OverlaySummary, PublishedPort, Report, Result, Usage
from ._sandbox import AsyncSandbox, RuleValue, Sandbox
from ._session import AsyncSession, Session, SessionInfo

__version__ = _native.VERSION

__all__ = [
    "AsyncDetachedCommand",
    "AsyncFileReader",
    "AsyncFileWriter",
    "AsyncFiles",
    "AsyncImageCache",
    "AsyncOverlay",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncSession",
    "Change",
    "Chunk",
    "CommandError",
    "CommandOptions",
    "CommandTimeoutError",
    "ConflictError",
    "Denial",
    "DetachedCommand",
    "DetachedInfo",
    "ExceedsPolicyError",
    "FileInfo",
    "Files",
    "ImageCache",
    "ImageInfo",
    "InvalidRequestError",
    "Layers",
    "LogChunk",
    "LostError",
    "Outcome",
    "Overlay",
    "OverlayInfo",
    "OverlaySummary",
    "Process",
    "PublishedPort",
    "RavelinError",
    "RefusedError",
    "Report",
    "Result",
    "RuleValue",
    "Sandbox",
    "Session",
    "SessionExistsError",
    "SessionGoneError",
    "SessionInfo",
    "SetupFailedError",
    "TryAgainError",
    "UnauthorizedError",
    "UnsupportedError",
    "UntrustedError",
    "Usage",
]

if (_program_directory := find_program_directory()) is not None:
    _native.set_program_directory(_program_directory)
