"""A sandbox client for the OpenAI Agents SDK."""

from ._client import RavelinSandboxClient, RavelinSandboxClientOptions
from ._session import RavelinSandboxSession, RavelinSandboxSessionState

__all__ = ["RavelinSandboxClient", "RavelinSandboxClientOptions", "RavelinSandboxSession", "RavelinSandboxSessionState"]
