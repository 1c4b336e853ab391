"""Fixtures. scripts/test-python runs these tests as an unprivileged user, in a network namespace of their own."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest
from support import SECRET, MockModel, require_variable

from ravelin import Sandbox, Session

# Otherwise the frameworks would look for price lists, credentials and telemetry servers.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HARBOR_TELEMETRY="off",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    MSWEA_SILENT_STARTUP="1",
    OPENAI_AGENTS_DISABLE_TRACING="1",
)


@pytest.fixture(scope="session", params=["userns", "helper"])
def via(request: pytest.FixtureRequest) -> str:
    if request.param == "helper":
        require_variable("RAVELIN_SOCKET")
    return str(request.param)


@pytest.fixture
def workspace(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """The current directory, which has a `.env`."""
    directory = tmp_path / "work"
    directory.mkdir()
    (directory / ".env").write_text(SECRET)
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture
def sandbox(via: str, workspace: Path) -> Sandbox:
    return Sandbox(via=via, write=[workspace], deny=[".env"])


@pytest.fixture
def session(sandbox: Sandbox) -> Iterator[Session]:
    with sandbox.start() as session:
        yield session


@pytest.fixture
def model() -> Iterator[MockModel]:
    with MockModel() as model:
        yield model


@pytest.fixture(scope="session")
def images() -> Path:
    """The output of tests/images/build."""
    return Path(require_variable("RAVELIN_TEST_IMAGES"))
