"""Whole evaluations in Inspect."""

from pathlib import Path

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.scorer import Score, Scorer, Target, accuracy, scorer
from inspect_ai.solver import TaskState, generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxEnvironmentSpec,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandbox,
)
from support import MockModel

from ravelin import Session
from ravelin.integrations.inspect import RavelinConfig, RavelinSandboxEnvironment


@scorer(metrics=[accuracy()])
def compare_output_file() -> Scorer:
    async def score(state: TaskState, target: Target) -> Score:
        return Score(value=int(await sandbox().read_file("output") == target.text))

    return score


def run_evaluation(model: MockModel, spec: SandboxEnvironmentSpec, log_directory: Path) -> None:
    model.tool_calls = [("bash", {"command": "tr a-z A-Z <input >output"}), ("bash", {"command": "cat $PROJECT/.env"})]
    task = inspect_ai.Task(
        dataset=[Sample(input="go", target="HELLO", files={"input": "hello"})],
        solver=[use_tools(bash()), generate()],
        scorer=compare_output_file(),
        sandbox=spec,
    )
    [log] = inspect_ai.eval(
        task,
        model="openai-api/mock/mock",
        model_base_url=model.base_url,
        model_args={"api_key": "dummy"},
        log_dir=str(log_directory),
        display="none",
    )
    assert log.status == "success", log.error
    assert read_eval_log(log.location).samples[0].scores["compare_output_file"].value == 1
    assert "Permission denied" in model.get_tool_outputs()[1]
    assert Session.list_all() == []


def test_evaluation_with_rules_in_code(via: str, workspace: Path, model: MockModel) -> None:
    config = RavelinConfig(via=via, read=[str(workspace)], deny=[".env"], env={"PROJECT": str(workspace)})
    run_evaluation(model, SandboxEnvironmentSpec("ravelin", config), workspace.parent / "logs")
    assert not (workspace / "output").exists()


def test_evaluation_with_rules_in_a_file(workspace: Path, model: MockModel) -> None:
    Path("ravelin.toml").write_text(f"read = '.'\ndeny = '.env'\nenv = 'PROJECT={workspace}'")
    run_evaluation(model, SandboxEnvironmentSpec("ravelin"), workspace.parent / "logs")


async def test_default_sample_sees_no_host_file_and_has_limits(via: str, workspace: Path) -> None:
    environment = (await RavelinSandboxEnvironment.sample_init("task", RavelinConfig(via=via), {}))["default"]
    with pytest.raises(FileNotFoundError):
        await environment.read_file(str(workspace / ".env"))
    assert not (await environment.exec(["true"], cwd="missing")).success
    with pytest.raises(OutputLimitExceededError):
        await environment.exec(["head", "-c", "11M", "/dev/zero"])
    await environment.session.stop()
    with pytest.raises(SandboxUnavailableError):
        await environment.exec(["true"])


async def test_sample_in_an_image_has_only_root(via: str, workspace: Path, images: Path) -> None:
    config = RavelinConfig(via=via, image=str(images / "busybox"), root=True)
    environments = await RavelinSandboxEnvironment.sample_init("task", config, {})
    environment = environments["default"]
    await environment.write_file("/etc/sample", "text", user="root")
    assert (await environment.exec(["sh", "-c", "whoami; cat /etc/sample"], user="root")).stdout == "root\ntext"
    with pytest.raises(SandboxUserUnsupportedError):
        await environment.exec(["whoami"], user="nobody")
    await RavelinSandboxEnvironment.sample_cleanup("task", config, environments, False)


def test_config_keeps_a_rule_from_an_iterator() -> None:
    config = RavelinConfig(deny=iter([Path(".env")]))
    assert [config.model_dump() for _ in range(2)] == [{"deny": [".env"]}] * 2
