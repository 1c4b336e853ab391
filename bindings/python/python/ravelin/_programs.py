"""Finds the programs that were installed with this package."""

from __future__ import annotations

import os

from . import _native


def find_program_directory() -> str | None:
    """Returns the directory that the installer put `ravelin` in, which is the environment's `bin`."""
    site_directory = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    # `pip install --target` moves the programs here, and leaves a path in RECORD that is outside the installation.
    candidates = [os.path.join(site_directory, "bin", "ravelin")]
    try:
        record_path = os.path.join(site_directory, f"ravelin-{_native.VERSION}.dist-info", "RECORD")
        with open(record_path, encoding="utf-8") as record:
            paths = [line.partition(",")[0] for line in record]
    except FileNotFoundError:
        paths = []
    candidates += [os.path.join(site_directory, path) for path in paths if os.path.basename(path) == "ravelin"]
    return next((os.path.dirname(path) for path in candidates if os.path.isfile(path)), None)
