"""Makes random changes below the working directory: random_operations.py SEED COUNT [inaccessible].

The same seed makes the same changes to equal trees.
"""

import contextlib
import os
import random
import shutil
import stat
import sys

NAMES = [b"a", b"b", b"c", b"d", b"e", b"f g", b'"q\\', b"\xff\x1b\n", b"-\xc3\xa9"]
FILE_MODES = [0o644, 0o600, 0o755, 0o444]
DIRECTORY_MODES = [0o755, 0o755, 0o700, 0o555]
# The mode of a file with hard links. It is not changed in place, since a copy-up would unlink it.
LINKED_MODE = 0o664

generator = random.Random(int(sys.argv[1]))


def list_entries(directory: bytes = b".") -> list[tuple[bytes, int]]:
    """Returns each path below `directory` with its mode, parents first."""
    entries = []
    for name in sorted(os.listdir(directory)):
        path = os.path.join(directory, name)
        entries.append((path, os.lstat(path).st_mode))
        if stat.S_ISDIR(entries[-1][1]):
            entries += list_entries(path)
    return entries


def generate_contents() -> bytes:
    if generator.random() < 0.25:
        return b"\0" + generator.randbytes(generator.randrange(300))
    endings = [b"\n", b"\n", b"\n", b"\r\n", b"\r", b""]
    return b"".join(b"%d" % generator.randrange(9) + generator.choice(endings) for _ in range(generator.randrange(40)))


def remove_entry(path: bytes) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        if can_remove_tree(path):
            shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def can_remove_tree(path: bytes) -> bool:
    """A removal that fails midway would depend on the order of a directory's entries."""
    entries = [(path, os.lstat(path).st_mode), *list_entries(path)]
    return all(mode & stat.S_IWUSR for _, mode in entries if stat.S_ISDIR(mode))


def create_file(path: bytes) -> None:
    with open(path, "xb") as file:
        file.write(generate_contents())


def edit_file(path: bytes) -> None:
    with open(path, "r+b") as file:
        contents = file.read()
        start = generator.randint(0, len(contents))
        file.seek(start)
        file.write(generate_contents()[:8] + contents[start + generator.randrange(6) :])
        file.truncate()


def run_operation() -> None:
    entries = list_entries()
    directories = [path for path, mode in entries if stat.S_ISDIR(mode)]
    files = [path for path, mode in entries if stat.S_ISREG(mode) and stat.S_IMODE(mode) != LINKED_MODE]
    new_path = os.path.join(generator.choice([b".", *directories]), generator.choice(NAMES))
    old_path = generator.choice(entries)[0] if entries else new_path
    file = generator.choice(files) if files else b"absent"
    directory = generator.choice(directories) if directories else b"absent"
    match generator.randrange(20):
        case 0 | 1 | 2 | 3:
            create_file(new_path)
        case 4 | 5 | 6:
            os.mkdir(new_path)
        case 7 | 8 | 9:
            edit_file(file)
        case 10:
            os.chmod(file, generator.choice(FILE_MODES))
        case 11:
            os.chmod(directory, generator.choice(DIRECTORY_MODES))
        case 12:
            os.symlink(generator.choice([b"/etc", b"..", b"a", b"absent/\xff"]), new_path)
        case 13:
            remove_entry(old_path)
        case 14 | 15:
            os.rename(old_path, new_path)
        case 16:
            remove_entry(directory)
            os.mkdir(directory)
            create_file(os.path.join(directory, b"a"))
        case 17:
            remove_entry(old_path)
            if generator.choice([True, False]):
                create_file(old_path)
            else:
                os.mkdir(old_path)
        case 18:
            create_file(new_path)
            os.chmod(new_path, LINKED_MODE)
            os.link(new_path, os.path.join(directory, b"link"))
        case _:
            os.utime(file)


os.umask(0o022)
for _ in range(int(sys.argv[2])):
    with contextlib.suppress(OSError):
        run_operation()
if sys.argv[3:] == ["inaccessible"]:
    for entry_path, entry_mode in reversed(list_entries()):
        if not stat.S_ISLNK(entry_mode) and stat.S_IMODE(entry_mode) != LINKED_MODE and generator.random() < 0.2:
            os.chmod(entry_path, 0)
