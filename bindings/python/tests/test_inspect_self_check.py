"""Inspect's own checks of a sandbox environment."""

from collections.abc import AsyncIterator
from pathlib import Path

import pytest
from inspect_ai.util import SandboxEnvironment, SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from ravelin.integrations.inspect import RavelinConfig, RavelinSandboxEnvironment

MULTI_USER_TESTS = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


@pytest.fixture
async def sandbox_env(request: pytest.FixtureRequest, via: str, workspace: Path) -> AsyncIterator[SandboxEnvironment]:
    if request.node.originalname in MULTI_USER_TESTS:
        reason = "a sandbox maps one uid"
        request.applymarker(pytest.mark.xfail(strict=True, raises=SandboxUserUnsupportedError, reason=reason))
    config = RavelinConfig(via=via)
    environments = await RavelinSandboxEnvironment.sample_init("self-check", config, {})
    yield environments["default"]
    await RavelinSandboxEnvironment.sample_cleanup("self-check", config, environments, False)
