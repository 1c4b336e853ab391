#!/usr/bin/env python3
"""An agent's shell tool: runs a script in a workspace, and prints the result for the model.

usage: run_tool.py WORKSPACE SCRIPT
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def run(workspace: Path, script: str) -> str:
    # Outside the workspace, so that the command cannot touch the report.
    with tempfile.TemporaryDirectory() as directory:
        report_file = Path(directory) / "report.json"
        rules = ["--write", str(workspace), "--cwd", str(workspace), "--deny", ".env"]
        options = ["--timeout", "30s", "--report", str(report_file)]
        completed = subprocess.run(
            ["ravelin", "run", *rules, *options, "--", "sh", "-c", script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
        report = json.loads(report_file.read_text(encoding="utf-8"))

    # The status alone cannot distinguish a rejection from a command that exits 125.
    if report["outcome"] == "refused":
        raise PermissionError(report["reason"])
    notes = [f"[{report['outcome']}, status {report['code']}]"]
    denials = report["denials"] or []
    notes += [f"[denied: {denial['operation']} {denial['path']}]" for denial in denials]
    return completed.stdout.decode(errors="replace") + "\n".join(notes)


if __name__ == "__main__":
    print(run(Path(sys.argv[1]).absolute(), sys.argv[2]))
