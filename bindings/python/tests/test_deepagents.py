"""LangChain's sandbox suite, and a whole agent."""

from collections.abc import Iterator
from pathlib import Path

import pytest
from deepagents import create_deep_agent
from langchain_openai import ChatOpenAI
from langchain_tests.integration_tests import SandboxIntegrationTests
from support import MockModel

from ravelin import Sandbox, Session
from ravelin.integrations.deepagents import RavelinSandbox

RELATIVE_GLOB = "deepagents requires absolute paths from glob, because its deny rules match only those"
CONTRADICTIONS = {
    "test_write_existing_file_fails": "deepagents' write overwrites an existing file",
    "test_glob_with_directories": "deepagents' glob never matches a directory",
    "test_glob": RELATIVE_GLOB,
    "test_glob_basic_pattern": RELATIVE_GLOB,
    "test_glob_hidden_files_explicitly": RELATIVE_GLOB,
    "test_glob_with_character_class": RELATIVE_GLOB,
    "test_glob_with_question_mark": RELATIVE_GLOB,
}


@pytest.mark.filterwarnings("ignore:Class-scoped fixtures defined as instance methods")
class TestStandardSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self, via: str) -> Iterator[RavelinSandbox]:
        with Sandbox(via=via, env={"PATH": "/usr/bin:/bin:/tmp/bin"}).start() as session:
            # The suite runs `python`, which Debian does not have by default.
            session.run("mkdir /tmp/bin; ln -s /usr/bin/python3 /tmp/bin/python", check=True)
            yield RavelinSandbox(session)

    @pytest.fixture(autouse=True)
    def mark_contradiction(self, request: pytest.FixtureRequest) -> None:
        if reason := CONTRADICTIONS.get(request.node.originalname):
            request.applymarker(pytest.mark.xfail(strict=True, raises=AssertionError, reason=reason))


def test_glob_returns_absolute_paths_of_files(session: Session, workspace: Path) -> None:
    session.run("touch a1.txt a2.txt b1.txt; mkdir a3.txt", check=True)
    matches = RavelinSandbox(session).glob("a?.txt", str(workspace)).matches
    assert sorted(match["path"] for match in matches) == [f"{workspace}/a1.txt", f"{workspace}/a2.txt"]


def test_agent_edits_the_workspace_and_cannot_read_a_denied_file(
    session: Session, workspace: Path, model: MockModel
) -> None:
    model.tool_calls = [
        ("write_file", {"file_path": f"{workspace}/input", "content": "hello"}),
        ("execute", {"command": "tr a-z A-Z <input >output; cat .env"}),
        ("read_file", {"file_path": f"{workspace}/.env"}),
        ("execute", {"command": "sleep 600", "timeout": 1}),
    ]
    chat_model = ChatOpenAI(model="mock", base_url=model.base_url, api_key="dummy")
    agent = create_deep_agent(model=chat_model, backend=RavelinSandbox(session))
    assert agent.invoke({"messages": "go"})["messages"][-1].content == "done"
    assert (workspace / "output").read_text() == "HELLO"
    _, denied_command, denied_read, timeout = model.get_tool_outputs()
    assert "Permission denied" in denied_command and "ravelin: " in denied_command
    assert "permission" in denied_read.lower()
    assert "timed out" in timeout


async def test_invalid_command_is_a_failed_response(session: Session) -> None:
    backend = RavelinSandbox(session)
    for response in (backend.execute("echo \0"), await backend.aexecute("echo \0")):
        assert response.exit_code == 126 and "NUL byte" in response.output
