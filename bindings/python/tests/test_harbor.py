"""A Harbor task, scored in Ravelin and outside it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harbor.models.trial.config import AgentConfig, EnvironmentConfig, TaskConfig, TrialConfig
from harbor.trial.trial import Trial

from ravelin import Session
from ravelin.integrations.harbor import RavelinEnvironment

ENVIRONMENT_CLASS = "ravelin.integrations.harbor:RavelinEnvironment"


@pytest.fixture
def task(workspace: Path, images: Path) -> Path:
    task = Path(shutil.copytree(Path(__file__).with_name("harbor_task"), workspace / "task"))
    config = task / "task.toml"
    config.write_text(config.read_text().replace("IMAGE", str(images / "debian")))
    return task


def score_on_host(task: Path, is_solved: bool) -> float:
    directory = Path(shutil.copytree(task / "environment", task.with_name("host")))
    if is_solved:
        subprocess.run(["bash", task / "solution/solve.sh"], cwd=directory, check=True)
    subprocess.run(["bash", task / "tests/test.sh", directory], cwd=directory, check=True)
    return float((directory / "reward.txt").read_text())


@pytest.mark.parametrize(("agent", "expected"), [("oracle", 1), ("nop", 0)])
async def test_trial_scores_as_on_the_host(via: str, task: Path, agent: str, expected: float) -> None:
    config = TrialConfig(
        task=TaskConfig(path=task),
        trials_dir=task.with_name("trials"),
        agent=AgentConfig(name=agent),
        environment=EnvironmentConfig(import_path=ENVIRONMENT_CLASS, kwargs={"rules": {"via": via}}),
    )
    result = await (await Trial.create(config)).run()
    assert result.exception_info is None
    assert result.verifier_result.rewards["reward"] == score_on_host(task, agent == "oracle") == expected
    assert Session.list_all() == []


def test_command_line(task: Path) -> None:
    harbor = [sys.executable, "-c", "from harbor.cli.main import app; app()"]
    options = ["--env", ENVIRONMENT_CLASS, "--ek", 'rules={"via": "userns"}', "--jobs-dir", "jobs"]
    subprocess.run([*harbor, "run", "--path", task, "--agent", "oracle", *options], check=True)
    [result_path] = Path("jobs").glob("*/*/result.json")
    assert json.loads(result_path.read_text())["verifier_result"]["rewards"] == {"reward": 1}


def test_rule_from_an_iterator_is_rejected() -> None:
    with pytest.raises(TypeError, match="'deny'.* must be a list"):
        RavelinEnvironment(rules={"deny": iter([".env"])})
