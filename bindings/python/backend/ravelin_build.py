"""maturin's build backend, after a step that adds Ravelin's programs to the wheel.

maturin packages either a module or a crate's binaries, and this wheel needs both. `MATURIN_PEP517_ARGS='--profile dev'`
selects the profile of both.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin

# These need root and systemd, and come from the system package.
SYSTEM_PROGRAMS = {"ravelin-helper", "ravelin-tpm"}
PACKAGE_MANIFEST = Path("../../packaging/Cargo.toml")
SCRIPT_DIRECTORY = Path("ravelin.data/scripts")

get_requires_for_build_wheel = maturin.get_requires_for_build_wheel
get_requires_for_build_editable = maturin.get_requires_for_build_editable


def list_programs() -> set[str]:
    programs = re.findall(r'^ *\["target/release/([^"/]+)",.*"755"\],$', PACKAGE_MANIFEST.read_text(), re.MULTILINE)
    return set(programs) - SYSTEM_PROGRAMS


def build_programs(config_settings: Mapping[str, Any] | None) -> None:
    """Builds the programs into `SCRIPT_DIRECTORY`, with the profile and target of maturin's arguments."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--profile", default="release")
    parser.add_argument("--target")
    options, _ = parser.parse_known_args(maturin.get_maturin_pep517_args(config_settings))
    programs = list_programs()
    command = [os.environ.get("CARGO", "cargo"), "build", "--locked", "--workspace", "--profile", options.profile]
    command += ["--message-format=json-render-diagnostics", *(f"--bin={name}" for name in sorted(programs))]
    command += ["--target", options.target] if options.target else []
    messages = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    executables = {Path(path).name: path for line in messages if (path := json.loads(line).get("executable"))}
    shutil.rmtree(SCRIPT_DIRECTORY, ignore_errors=True)
    SCRIPT_DIRECTORY.mkdir(parents=True)
    for name in programs:
        shutil.copy(executables[name], SCRIPT_DIRECTORY)


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Mapping[str, Any] | None = None) -> str:
    SCRIPT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    return str(maturin.prepare_metadata_for_build_wheel(metadata_directory, config_settings))


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: Mapping[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    build_programs(config_settings)
    return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: Mapping[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    build_programs(config_settings)
    return str(maturin.build_editable(wheel_directory, config_settings, metadata_directory))


def build_sdist(sdist_directory: str, config_settings: Mapping[str, Any] | None = None) -> str:
    raise NotImplementedError("the programs need the whole repository: build a wheel, or install from its git URL")
