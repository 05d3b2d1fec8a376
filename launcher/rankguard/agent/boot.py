"""The first code to run on a host. The head sends this text, then one line of JSON.

It keeps the guard and the agent in one archive, named by its content and compiled once a host.
Only a host that lacks the archive asks for the source. It imports nothing of ours, as nothing is
there yet.
"""

import fcntl
import json
import os
import re
import stat
import sys
from contextlib import suppress
from functools import lru_cache

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

_NOBODY = 65534
# Python is slow to list an archive's files, so only these have their own. They load the rest.
_FIRST_MODULES = (
    "site/sitecustomize.py",
    "rankguard/__init__.py",
    "rankguard/guard/__init__.py",
    "rankguard/guard/interpreter/__init__.py",
    "rankguard/guard/interpreter/archive.py",
    "rankguard/guard/interpreter/preloads.py",
)
_EVERY_PYTHONS_MARSHAL = 4


def _is_trusted(owner: int) -> bool:
    if owner != _NOBODY:
        return owner in (0, os.getuid())
    # A container without root has no number for the host's root, and shows it as this one.
    with open("/proc/self/uid_map") as file:
        spans = [[int(word) for word in line.split()] for line in file]
    return owner == os.getuid() or not any(0 <= owner - first < size for first, _, size in spans)


def check_path(path: str, allows_sticky: bool = True) -> None:
    """Raises unless only this user and root can change what `path` leads to.

    In a sticky directory, such as /tmp, others can only take a name that has become free.
    """
    os.stat(path)  # This finds a loop of links.
    parent, found = os.path.dirname(path), os.lstat(path)
    if parent != path:
        check_path(parent, allows_sticky)
    if not _is_trusted(found.st_uid):
        raise PermissionError(path + " belongs to another user")
    if stat.S_ISLNK(found.st_mode):
        check_path(os.path.join(os.path.realpath(parent), os.readlink(path)), allows_sticky)
    elif found.st_mode & 0o022 and not (allows_sticky and found.st_mode & stat.S_ISVTX):
        raise PermissionError("other users can write to " + path)


def is_private(path: str) -> bool:
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022


def private_directory(path: str) -> str:
    parent = os.path.dirname(path)
    check_path(parent if os.path.lexists(parent) else private_directory(parent))
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)
    os.lstat(path)  # If it has just been removed, that is the error.
    if not is_private(path):
        raise PermissionError(path + " is not a directory that only this user can write")
    return path


def hold(path: str) -> int:
    """Makes the directory, and marks it as in use for as long as the descriptor stays open.

    A process whose lease has run out may be removing it just now, under an exclusive lock.
    systemd's cleaner of /tmp heeds the mark too.
    """
    for _ in range(5):
        with suppress(FileExistsError, FileNotFoundError):
            descriptor = os.open(private_directory(path), os.O_RDONLY)
            with suppress(OSError):  # Some file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            with suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    return descriptor
            os.close(descriptor)
    return os.open(private_directory(path), os.O_RDONLY)  # This says what is wrong.


def build_archive(name: str, sources: "dict[str, str]") -> bytes:
    import importlib.util
    import io
    import marshal
    import zipfile

    magic, buffer, compiled = importlib.util.MAGIC_NUMBER, io.BytesIO(), {}
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, text in sources.items():
            # Coverage tools pass over a name in angle brackets, and look for any other on disk.
            shown = "</" + path + ">"
            compiled[path] = marshal.dumps(compile(text, shown, "exec", dont_inherit=True))
            if path in _FIRST_MODULES:
                # Another Python than this one reads the source, and must give it the same name.
                named = "exec(compile(" + ascii(text) + ", " + ascii(shown) + ", 'exec'))"
                archive.writestr(path, named)
                archive.writestr(path + "c", magic + b"\1" + bytes(11) + compiled[path])
        archive.writestr("name", name)
        archive.writestr(magic.hex(), marshal.dumps(compiled))
        archive.writestr("sources", marshal.dumps(sources, _EVERY_PYTHONS_MARSHAL))
    return buffer.getvalue()


def write_whole(path: str, data: bytes) -> None:
    partial = path + "." + os.urandom(6).hex()
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        os.replace(partial, path)
    except OSError:
        with suppress(OSError):
            os.unlink(partial)
        raise


@lru_cache(maxsize=None)
def _sources_from_the_head() -> "dict[str, str]":
    os.write(1, b'\n{"type":"WantsCode"}\n')  # A shell start-up file may have left a line open.
    sources: dict[str, str] = json.loads(sys.stdin.buffer.readline())
    return sources


def cached_archive(parent: str, digest: str, sources: "Callable[[], dict[str, str]]") -> bytes:
    name = digest + "-" + sys.implementation.cache_tag + ".zip"
    try:
        cache = private_directory(os.path.join(parent, "rankguard-code-" + str(os.getuid())))
        path = os.path.join(cache, name)
        if not os.path.exists(path):
            write_whole(path, build_archive(name, sources()))
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return build_archive(name, sources())


def _places(wanted: str) -> "list[str]":
    """Where the run's files may go. A place that has them already comes first."""
    parent, name = os.path.split(wanted)
    own = os.environ.get("TMPDIR", "").rstrip("/")
    is_plain = re.fullmatch(r"/[\w./+-]+", own)  # Launchers paste the path into shell commands.
    usual = ["/tmp", own if is_plain else "/tmp", "/var/tmp", "/dev/shm"]
    parents = [parent, *usual] if parent in usual else [parent]
    paths = [os.path.join(each, name) for each in dict.fromkeys(parents)]
    return sorted(paths, key=lambda at: not (is_private(at) and os.path.exists(at + "/code.zip")))


def settle(wanted: str, code: "Callable[[str], bytes]") -> "tuple[str, int]":
    """Holds the first place that takes our code. `code` gives that, from the place's parent."""
    errors = []
    for path in _places(wanted):
        held = None
        try:
            held = hold(path)
            if not os.path.exists(path + "/code.zip"):
                write_whole(path + "/code.zip", code(os.path.dirname(path)))
            return path, held
        except OSError as error:
            errors.append(path + ": " + (error.strerror or str(error)))
        if held is not None:
            os.close(held)
            with suppress(OSError):
                os.rmdir(path)
    raise OSError("cannot write to " + "; nor to ".join(errors))


def boot() -> "tuple[str, int, str, float | None]":
    """Makes the agent importable, and returns the arguments for its `serve`."""
    order = json.loads(sys.stdin.buffer.readline())
    if sys.version_info < (3, 8):  # noqa: UP036 (any Python gets here)
        sys.exit("rankguard-boot: Python 3.8 or later is needed, not " + sys.version.split()[0])
    try:
        scratch, held = settle(
            order["scratch"], lambda at: cached_archive(at, order["digest"], _sources_from_the_head)
        )
    except OSError as error:
        sys.exit("rankguard-boot: " + str(error))
    _sources_from_the_head.cache_clear()
    # By its descriptor, this is the file that was checked, whatever becomes of the folder.
    sys.path.insert(0, "/proc/self/fd/" + str(os.open("code.zip", os.O_RDONLY, dir_fd=held)))
    return scratch, held, order["token"], order["lease_s"]
