"""What the tests share, other than fixtures."""

import json
import os
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import pytest

SECRET = "TOKEN=dummy-secret"
TEST_TIMEOUT = 60


def require_variable(name: str) -> str:
    if name not in os.environ:
        (pytest.fail if "CI" in os.environ else pytest.skip)(f"{name} is not set: run scripts/test-python")
    return os.environ[name]


def wait_until(predicate: Callable[[], object]) -> None:
    deadline = time.monotonic() + TEST_TIMEOUT
    while not predicate():
        assert time.monotonic() < deadline, f"the condition was still false after {TEST_TIMEOUT} s"
        time.sleep(0.02)


def create_sleep_duration() -> str:
    """Returns a long duration that identifies one test's `sleep` among the host's processes."""
    return f"600.{uuid.uuid4().int % 10**12}"


def is_sleeping(duration: str) -> bool:
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.read_bytes() == f"sleep\0{duration}\0".encode():
                return True
    return False


class MockModel(ThreadingHTTPServer):
    """OpenAI's Chat Completions API on loopback. It makes each of `tool_calls` in turn, and then says `done`."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _CompletionHandler)
        self.base_url = f"http://127.0.0.1:{self.server_port}/v1"
        self.tool_calls: list[tuple[str, dict[str, Any]]] = []
        self.requests: list[dict[str, Any]] = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()

    def get_tool_outputs(self) -> list[str]:
        """Returns the tools' results that the last request contained."""
        assert SECRET not in json.dumps(self.requests)
        return [str(message["content"]) for message in self.requests[-1]["messages"] if message["role"] == "tool"]

    def create_completion(self, request: dict[str, Any]) -> dict[str, Any]:
        self.requests.append(request)
        message: dict[str, Any] = {"role": "assistant", "content": "done"}
        finish_reason = "stop"
        if self.tool_calls:
            name, arguments = self.tool_calls.pop(0)
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"id": f"call_{len(self.requests)}", "type": "function", "function": function}
            message = {"role": "assistant", "content": None, "tool_calls": [call]}
            finish_reason = "tool_calls"
        return {
            "id": f"chatcmpl-{len(self.requests)}",
            "object": "chat.completion",
            "created": 0,
            "model": request["model"],
            "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
            "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
        }


class _CompletionHandler(BaseHTTPRequestHandler):
    server: MockModel

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/chat/completions" or request.get("stream"):
            self.send_error(400, "only unstreamed chat completions are implemented")
            return
        body = json.dumps(self.server.create_completion(request)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
