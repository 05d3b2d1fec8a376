"""Reads a small text file as editors on any system save it."""

from __future__ import annotations

import codecs

from rankguard.job.errors import JobError

MAX_BYTES = 1024 * 1024


def read_text(path: str, origin: str = "") -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise JobError(origin, f"cannot read {path}: {error.strerror}. Check the path.") from None
    return decode(data, path)


def decode(data: bytes, name: str) -> str:
    if len(data) > MAX_BYTES:
        raise JobError(name, "the file is over the limit of 1 MB. Write hosts as ranges: n[1-99].")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise JobError(f"{name}:{line}", "this is not UTF-8 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
