"""An environment for mini-swe-agent."""

from __future__ import annotations

import os
import platform
from typing import Any

from minisweagent.environments.local import LocalEnvironment, LocalEnvironmentConfig
from minisweagent.utils.serialize import recursive_merge
from pydantic import ConfigDict

from ravelin import InvalidRequestError, Sandbox

from ._notes import append_notes

_MAX_OUTPUT_BYTES = 10 << 20
_FILESYSTEM_KEYS = frozenset({"read", "write", "mount", "image"})


class RavelinEnvironmentConfig(LocalEnvironmentConfig):
    """`cwd`, `env` and `timeout`, and any other keyword argument of `ravelin.Sandbox`."""

    model_config = ConfigDict(extra="allow")


def _build_sandbox(config: RavelinEnvironmentConfig) -> Sandbox:
    rules = config.model_dump() | {"cwd": config.cwd or None}
    if not _FILESYSTEM_KEYS.isdisjoint(rules):
        return Sandbox(**rules)
    if config.cwd and os.path.realpath(config.cwd) != os.getcwd():
        return Sandbox(write=config.cwd, **rules)
    return Sandbox.for_current_directory(**rules)


class RavelinEnvironment(LocalEnvironment):
    """Runs an agent's commands in one session. With no key that grants a path, they can write `cwd`."""

    def __init__(self, *, config_class: type = RavelinEnvironmentConfig, **kwargs: Any) -> None:
        super().__init__(config_class=config_class, **kwargs)
        self.session = _build_sandbox(self.config).start()

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None) -> dict[str, Any]:
        command = action.get("command", "")
        try:
            result = self.session.run(
                command, cwd=cwd or None, timeout=timeout or None, merge_stderr=True, max_output=_MAX_OUTPUT_BYTES
            )
        except InvalidRequestError as error:
            return {"output": "", "returncode": -1, "exception_info": str(error)}
        output = {"output": result.stdout, "returncode": result.exit_code, "exception_info": ""}
        if result.outcome == "timeout":
            output["returncode"] = -1
            output["exception_info"] = f"The command timed out after {timeout or self.config.timeout} seconds."
        elif result.stdout_truncated:
            output["exception_info"] = f"The output was cut off after {_MAX_OUTPUT_BYTES} bytes."
        else:
            # A submission is the command's own output, so the notes are added afterwards.
            self._check_finished(output)
        return output | {"output": append_notes(result.stdout, result)}

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        # Unlike LocalEnvironment's, these leave out this process's environment.
        variables: dict[str, Any] = recursive_merge(self.config.model_dump(), platform.uname()._asdict(), kwargs)
        return variables

    def cleanup(self) -> None:
        """Stops the session. Dropping the environment does too."""
        self.session.stop()
