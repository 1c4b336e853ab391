"""An environment for Harbor: `harbor run --env ravelin.integrations.harbor:RavelinEnvironment`."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.models.task.config import NetworkMode
from harbor.models.trial.config import ResourceMode

from ravelin import AsyncSandbox, AsyncSession, RuleValue

from ._notes import append_notes

_ROOT_USERS = (None, "root", 0, "0")


class RavelinEnvironment(BaseEnvironment):
    """Runs a trial as root in one session on the task's `docker_image`.

    `rules` are keyword arguments of `ravelin.Sandbox`, which override those that the task implies.
    """

    def __init__(self, *args: Any, rules: dict[str, RuleValue] | None = None, **kwargs: Any) -> None:
        self._rules = rules or {}
        for key, value in self._rules.items():
            if isinstance(value, Iterator):
                raise TypeError(f"rules[{key!r}] must be a list: Harbor reuses it, and an iterator would be empty")
        self._session: AsyncSession | None = None
        self._directory = "/"
        super().__init__(*args, **kwargs)

    @staticmethod
    def type() -> str:
        return "ravelin"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def session(self) -> AsyncSession:
        """The trial's session, between `start` and `stop`."""
        if self._session is None:
            raise RuntimeError("the environment is not started")
        return self._session

    def _validate_definition(self) -> None:
        if (self.environment_dir / "docker-compose.yaml").exists():
            raise ValueError(f"Ravelin runs one container, and {self.environment_dir} has a docker-compose.yaml")
        if not self.task_env_config.docker_image and "image" not in self._rules:
            raise ValueError("Ravelin builds no Dockerfile: set the task's docker_image, or `image` in `rules`")
        if self._host_mounts:
            raise ValueError("Harbor's mounts are not supported: set `mount` in `rules`")

    def _build_rules(self) -> dict[str, RuleValue]:
        policy = self.network_policy
        memory_mb = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        storage_mb = self._effective_storage_mb
        return {
            "image": self.task_env_config.docker_image,
            "root": True,
            "net": ["any"] if policy.network_mode == NetworkMode.PUBLIC else policy.allowed_hosts,
            "cpus": self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT),
            "memory": memory_mb and f"{memory_mb}M",
            "tmp_size": storage_mb and f"{storage_mb}M",
            **self._rules,
        }

    async def start(self, force_build: bool) -> None:
        self._session = await AsyncSandbox(**self._build_rules()).start()
        image_directory = (await self.session.run("pwd", check=True)).stdout.removesuffix("\n")
        self._directory = posixpath.join(image_directory, self.task_env_config.workdir or "")
        log_directories = [f"/logs/{name}" for name in ("agent", "verifier", "artifacts")]
        for directory in {self._directory, *log_directories, *self._mount_targets(writable_only=True)}:
            await self.session.files.make_dir(directory)
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.stop()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if (user := self._resolve_user(user)) not in _ROOT_USERS:
            raise ValueError(f"cannot run as {user!r}: a Ravelin sandbox has one user, root")
        callback = self._output_callback()
        result = await self.session.run(
            command,
            cwd=posixpath.join(self._directory, cwd or ""),
            env=self._merge_env(env),
            timeout=timeout_sec or None,
            on_stdout=None if callback is None else lambda text: callback(text, "stdout"),
            on_stderr=None if callback is None else lambda text: callback(text, "stderr"),
        )
        if result.outcome == "timeout":
            # As Harbor's Docker environment does.
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(
            stdout=result.stdout, stderr=append_notes(result.stderr, result), return_code=result.exit_code
        )

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.session.files.upload(Path(source_path).resolve(), target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        # This follows a symlink inside the sandbox. A copy of the link would point at the host's files.
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        async with await self.session.files.open_reader(source_path) as reader:
            Path(target_path).unlink(missing_ok=True)
            with open(target_path, "xb") as target:
                async for chunk in reader:
                    target.write(chunk)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        # Harbor's own transfer rejects a link that leaves the directory, which the host would otherwise follow.
        await self.download_dir_with_exclusions(source_dir=source_dir, target_dir=target_dir, exclude=[])
