"""Creates, resumes and deletes sessions."""

from __future__ import annotations

import os
import uuid
from typing import Literal

from agents.sandbox import Manifest
from agents.sandbox.session import BaseSandboxClient, BaseSandboxClientOptions, SandboxSession, SandboxSessionState
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot

from ravelin import AsyncSandbox, RuleValue
from ravelin._sandbox import copy_rules

from ._session import RavelinSandboxSession, RavelinSandboxSessionState


class RavelinSandboxClientOptions(BaseSandboxClientOptions):
    """`exposed_ports` are published on free ports of the host's loopback."""

    type: Literal["ravelin"] = "ravelin"
    exposed_ports: tuple[int, ...] = ()


class RavelinSandboxClient(BaseSandboxClient[RavelinSandboxClientOptions | None]):
    """Runs each of the SDK's sessions in a Ravelin session.

    `workspace` is the host's directory that appears at the manifest's root. The default is a temporary one. `rules`
    are keyword arguments of `ravelin.Sandbox`. Neither is part of a session's serialized state, so whoever can edit
    that state cannot grant another path of the host.
    """

    backend_id = "ravelin"
    supports_default_options = True

    def __init__(self, *, workspace: str | os.PathLike[str] | None = None, **rules: RuleValue) -> None:
        if rules.get("cwd") is not None:
            raise ValueError("cwd cannot be set: commands start in the manifest's root")
        self._rules = copy_rules(rules)
        # This rejects a malformed rule now, and not in the first run.
        AsyncSandbox(**self._rules)
        self._workspace = None if workspace is None else os.path.abspath(workspace)
        self._sessions: dict[uuid.UUID, RavelinSandboxSession] = {}

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: RavelinSandboxClientOptions | None = None,
    ) -> SandboxSession:
        session_id = uuid.uuid4()
        state = RavelinSandboxSessionState(
            session_id=session_id,
            manifest=self._validate_manifest_for_create(manifest or Manifest()),
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            exposed_ports=options.exposed_ports if options else (),
        )
        return self._register_session(RavelinSandboxSession(state, self._rules, self._workspace))

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        if not isinstance(state, RavelinSandboxSessionState):
            raise TypeError(f"state must be a RavelinSandboxSessionState, not {type(state).__name__}")
        state.assert_path_grants_rebound()
        session = RavelinSandboxSession(state, self._rules, self._workspace)
        session.continue_from(self._sessions.get(state.session_id))
        return self._register_session(session)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        if (inner := self._sessions.pop(session.state.session_id, None)) is not None:
            await inner.delete()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, RavelinSandboxSessionState)

    def _register_session(self, session: RavelinSandboxSession) -> SandboxSession:
        self._sessions[session.state.session_id] = session
        return self._wrap_session(session)
