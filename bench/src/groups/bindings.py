"""Measures the Python package for bindings.rs, and prints the figures as JSON."""

import asyncio
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

sys.path.insert(0, os.path.join(os.environ["RAVELIN_PACKAGES"], "python"))

from ravelin import AsyncSandbox, Sandbox, Session  # noqa: E402

ROUND_COUNT = int(sys.argv[1])
FILE_BYTES, SESSION_COUNT = (1_000_000_000, 500) if ROUND_COUNT >= 10 else (32_000_000, 20)
CHUNK_BYTES = 1_000_000
COMMAND = ["/bin/true"]


def measure_seconds(workload: Callable[[], object]) -> float:
    start = time.perf_counter()
    workload()
    return time.perf_counter() - start


def get_peak_rss() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_commands(session: Session) -> dict[str, float]:
    samples = [
        (
            measure_seconds(lambda: subprocess.run(COMMAND, capture_output=True, check=True)),
            measure_seconds(lambda: session.run(COMMAND, check=True)),
        )
        for _ in range(ROUND_COUNT)
    ]
    return {
        "native_seconds": statistics.median(sample[0] for sample in samples),
        "session_seconds": statistics.median(sample[1] for sample in samples),
    }


def measure_files(session: Session) -> dict[str, float]:
    chunk = os.urandom(CHUNK_BYTES)

    def write_file() -> None:
        with session.files.open_writer("large") as writer:
            for _ in range(FILE_BYTES // CHUNK_BYTES):
                writer.write(chunk)

    def read_file() -> None:
        with session.files.open_reader("large") as reader:
            assert sum(map(len, iter(lambda: reader.read(CHUNK_BYTES), b""))) == FILE_BYTES

    initial_rss = get_peak_rss()
    figures = {
        "write_bytes_per_second": FILE_BYTES / measure_seconds(write_file),
        "read_bytes_per_second": FILE_BYTES / measure_seconds(read_file),
        "rss_growth_bytes": get_peak_rss() - initial_rss,
    }
    session.files.remove("large")
    return figures


async def run_concurrent_sessions() -> None:
    sandbox = AsyncSandbox(via="userns", write=".")
    sessions = await asyncio.gather(*(sandbox.start() for _ in range(SESSION_COUNT)))
    await asyncio.gather(*(session.run(COMMAND, check=True) for session in sessions))
    await asyncio.gather(*(session.stop() for session in sessions))


def main() -> None:
    with Sandbox(via="userns", write=".").start() as session:
        figures = measure_commands(session) | measure_files(session)
    figures["concurrent_sessions_seconds"] = measure_seconds(lambda: asyncio.run(run_concurrent_sessions()))
    print(json.dumps(figures))


main()
