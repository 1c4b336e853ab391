"""The caller's cache of container images."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass

from . import _native
from ._command import StrPath
from ._report import convert_record
from ._waiting import await_task, wait_for_task


@dataclass(frozen=True)
class ImageInfo:
    """A cached image. `size` is in unpacked bytes, and each item of `env` is `NAME=VALUE`."""

    name: str
    id: str
    size: int
    layer_count: int
    env: tuple[str, ...]
    working_directory: str | None
    user: str


def _parse_images(text: str) -> list[ImageInfo]:
    return [convert_record(ImageInfo, record) for record in json.loads(text)]


class ImageCache:
    """The cache that `Sandbox(image=...)` fills on first use."""

    def pull(self, reference: str) -> ImageInfo:
        """Downloads an image from its registry, even if an older version is cached."""
        return _parse_images(wait_for_task(_native.pull_image(reference)))[0]

    def import_image(self, path: StrPath, name: str | None = None) -> ImageInfo:
        """Adds an OCI layout or an archive, which `name` then refers to."""
        return _parse_images(wait_for_task(_native.import_image(os.path.abspath(path), name)))[0]

    def list_all(self) -> list[ImageInfo]:
        """Lists the cached images."""
        return _parse_images(wait_for_task(_native.list_images()))

    def remove(self, name: str) -> None:
        """Removes an image, and the layers that no other uses."""
        wait_for_task(_native.remove_image(name))


class AsyncImageCache:
    """`ImageCache` for asyncio."""

    async def pull(self, reference: str) -> ImageInfo:
        """See `ImageCache.pull`."""
        return _parse_images(await await_task(_native.pull_image(reference)))[0]

    async def import_image(self, path: StrPath, name: str | None = None) -> ImageInfo:
        """See `ImageCache.import_image`."""
        return _parse_images(await await_task(_native.import_image(os.path.abspath(path), name)))[0]

    async def list_all(self) -> list[ImageInfo]:
        """See `ImageCache.list_all`."""
        return _parse_images(await await_task(_native.list_images()))

    async def remove(self, name: str) -> None:
        """See `ImageCache.remove`."""
        await await_task(_native.remove_image(name))
