"""Commands that a model polls and types into, for the SDK's `exec_command` and `write_stdin` tools."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from contextlib import suppress

from agents.sandbox.session.pty_output import collect_pty_output
from agents.sandbox.session.pty_types import PtyExecUpdate

from ravelin import AsyncProcess, LostError

from .._notes import format_notes

_MAX_BUFFERED_BYTES = 16 << 20
_LOST_EXIT_CODE = 125


class InteractiveCommand:
    """Reads a command's output in the background. A poll returns at most the newest `_MAX_BUFFERED_BYTES`."""

    def __init__(self, process_id: int, process: AsyncProcess, has_terminal: bool) -> None:
        self.process_id = process_id
        self.last_used = time.monotonic()
        self._process = process
        self._has_terminal = has_terminal
        self._chunks: deque[bytes] = deque()
        self._buffered_bytes = 0
        self._exit_code: int | None = None
        self._reader = asyncio.create_task(self._read_output())

    def has_exited(self) -> bool:
        return self._exit_code is not None

    def send_input(self, text: str) -> None:
        if not self._has_terminal:
            # The SDK matches this message.
            raise RuntimeError("stdin is not available for this process")
        self._process.send_stdin(text)

    async def poll(self, yield_time_ms: int, max_output_tokens: int | None) -> PtyExecUpdate:
        self.last_used = time.monotonic()
        # `collect_pty_output` would accumulate output without a limit if it did the waiting.
        await asyncio.wait([self._reader], timeout=yield_time_ms / 1000)
        output, token_count, has_exited = await collect_pty_output(
            output_chunks=self._chunks,
            output_lock=asyncio.Lock(),
            output_notify=asyncio.Event(),
            is_done=self.has_exited,
            yield_time_ms=0,
            max_output_tokens=max_output_tokens,
        )
        if has_exited:
            return PtyExecUpdate(None, output, self._exit_code, token_count)
        return PtyExecUpdate(self.process_id, output, None, token_count)

    async def terminate(self) -> None:
        with suppress(LostError):
            self._process.kill()
        await self._reader

    async def _read_output(self) -> None:
        last_character = ""
        try:
            async for chunk in self._process:
                self._append_output(chunk.data)
                last_character = chr(chunk.data[-1])
            result = await self._process.wait()
        except LostError as error:
            self._exit_code = _LOST_EXIT_CODE
            self._append_output(f"\nravelin: {error}\n".encode())
        else:
            self._exit_code = result.exit_code
            self._append_output(format_notes(result, last_character).encode())

    def _append_output(self, data: bytes) -> None:
        # A poll takes every chunk, and may put back a partial character.
        if len(self._chunks) <= 1:
            self._buffered_bytes = sum(map(len, self._chunks))
        self._chunks.append(data)
        self._buffered_bytes += len(data)
        while self._buffered_bytes > _MAX_BUFFERED_BYTES and len(self._chunks) > 1:
            self._buffered_bytes -= len(self._chunks.popleft())
