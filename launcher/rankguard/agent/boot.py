"""The first code to run on a host. The head sends this text, then one line of JSON.

It keeps the guard and the agent in one archive, named by its content and compiled once a host.
It imports nothing of ours, as nothing is there yet.
"""

import fcntl
import json
import os
import stat
import sys
from contextlib import suppress


def private_directory(path: str) -> str:
    os.makedirs(path, 0o700, exist_ok=True)
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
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


def build_archive(sources: "dict[str, str]") -> bytes:
    import importlib.util
    import io
    import marshal
    import zipfile

    unchecked_header = importlib.util.MAGIC_NUMBER + b"\1" + bytes(11)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in sources.items():
            archive.writestr(name, text)
            code = compile(text, "/" + name, "exec", dont_inherit=True)
            archive.writestr(name + "c", unchecked_header + marshal.dumps(code))
    return buffer.getvalue()


def write_whole(path: str, data: bytes) -> None:
    partial = path + "." + os.urandom(6).hex()
    with open(partial, "wb") as file:
        file.write(data)
    os.replace(partial, path)


def cached_archive(parent: str, digest: str, sources: "dict[str, str]") -> bytes:
    name = digest + "-" + sys.implementation.cache_tag + ".zip"
    try:
        cache = private_directory(os.path.join(parent, "rankguard-code-" + str(os.getuid())))
        path = os.path.join(cache, name)
        if not os.path.exists(path):
            write_whole(path, build_archive(sources))
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return build_archive(sources)


def boot() -> "tuple[str, int, str, float | None]":
    """Makes the agent importable, and returns the arguments for its `serve`."""
    order = json.loads(sys.stdin.buffer.readline())
    if sys.version_info < (3, 8):  # noqa: UP036 (any Python gets here)
        sys.exit("rankguard-boot: Python 3.8 or later is needed, not " + sys.version.split()[0])
    try:
        scratch = order["scratch"]
        held = hold(scratch)
        archive = os.path.join(scratch, "code.zip")
        if not os.path.exists(archive):
            parent = os.path.dirname(scratch)
            write_whole(archive, cached_archive(parent, order["digest"], order.pop("sources")))
    except OSError as error:
        sys.exit("rankguard-boot: cannot write to " + order["scratch"] + ": " + str(error))
    sys.path.insert(0, archive)
    return scratch, held, order["token"], order["lease_s"]
