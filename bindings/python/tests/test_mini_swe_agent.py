"""mini-swe-agent, with its own configuration and model client."""

from pathlib import Path

import pytest
from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments import get_environment
from minisweagent.models import get_model
from support import MockModel

ENVIRONMENT_CLASS = "ravelin.integrations.mini_swe_agent.RavelinEnvironment"


def test_agent_submits(via: str, workspace: Path, model: MockModel, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("HOST_ONLY", "value")
    commands = [
        "echo hello >output; echo kept >/tmp/file",
        'cat .env; echo "[$HOST_ONLY]"',
        "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; cat /tmp/file",
    ]
    model.tool_calls = [("bash", {"command": command}) for command in commands]
    config = get_config_from_spec("mini.yaml")
    environment = get_environment(
        config["environment"] | {"environment_class": ENVIRONMENT_CLASS, "via": via, "deny": [".env"]}
    )
    connection = {
        "model_kwargs": {"api_base": model.base_url, "api_key": "dummy"},
        "context_window": 100_000,
        "cost_tracking": "ignore_errors",
    }
    agent = DefaultAgent(get_model("openai/mock", config["model"] | connection), environment, **config["agent"])
    result = agent.run("go")
    assert (result["exit_status"], result["submission"]) == ("Submitted", "kept\n")
    assert (workspace / "output").read_text() == "hello\n"
    assert "Permission denied" in model.get_tool_outputs()[1] and "[]" in model.get_tool_outputs()[1]
    assert agent.serialize()["info"]["config"]["environment"]["deny"] == [".env"]
    environment.cleanup()


def test_timeout_is_an_observation(workspace: Path) -> None:
    environment = get_environment({"environment_class": ENVIRONMENT_CLASS, "via": "userns", "timeout": 1})
    output = environment.execute({"command": "sleep 600"})
    assert (output["returncode"], output["exception_info"]) == (-1, "The command timed out after 1 seconds.")
    environment.cleanup()


def test_commands_run_in_an_image(via: str, workspace: Path, images: Path) -> None:
    rules = {"via": via, "image": str(images / "debian"), "root": True, "cwd": "/opt"}
    environment = get_environment({"environment_class": ENVIRONMENT_CLASS, **rules})
    assert environment.execute({"command": "touch new && pwd && whoami"})["output"] == "/opt\nroot\n"
    environment.cleanup()
