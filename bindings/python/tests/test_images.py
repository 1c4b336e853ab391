"""Images."""

from pathlib import Path

from ravelin import AsyncImageCache, ImageCache, Sandbox


async def test_imported_image_runs_as_root(via: str, workspace: Path, images: Path) -> None:
    info = ImageCache().import_image(images / "busybox", "localhost/python-test")
    assert info in await AsyncImageCache().list_all()
    with Sandbox(via=via, image=info.name, root=True).start() as session:
        session.files.write("/opt/file", "in the image")
        assert session.run(["sh", "-c", "id -u; cat /opt/file"]).stdout == "0\nin the image"
    assert not Path("/opt/file").exists()
    ImageCache().remove(info.name)
    assert info not in ImageCache().list_all()
