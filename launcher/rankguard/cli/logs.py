"""What `rankguard logs` prints."""

from __future__ import annotations

import time

from rankguard.cli.live_output import LiveOutput
from rankguard.cli.text import time_text
from rankguard.runs.directory import RunDirectory
from rankguard.runs.log_order import Piece, Reader

_STAMP_WIDTH = len("2030-01-01 00:00:00.000")


class _StampedOutput(LiveOutput):
    stamp = b""

    def write(self, stream: int, data: bytes) -> None:
        lines = data.removesuffix(b"\n").replace(b"\n", b"\n" + self.stamp)
        super().write(stream, self.stamp + lines + b"\n")


def _stamp(wall_time: float | None) -> bytes:
    text = "-" if wall_time is None else f"{time_text(wall_time)}.{int(wall_time % 1 * 1000):03}"
    return f"{text:{_STAMP_WIDTH}} ".encode()


def show(
    run: RunDirectory,
    rank: int | None,
    *,
    merged: bool,
    tail: int | None,
    follow: bool,
    timestamps: bool,
) -> None:
    reader, output = Reader(run, rank, merged), _StampedOutput(tagged=rank is None)

    def show_piece(piece: Piece) -> None:
        output.stamp = _stamp(piece.time) if timestamps else b""
        output.show_log(piece.rank, 1, run.log(piece.rank), piece.start, piece.end)

    if tail is not None:
        for piece in reader.tail(tail):
            show_piece(piece)
        if not follow:
            return
    while True:
        goes_on = follow and run.is_live()
        for piece in reader.new_pieces():
            show_piece(piece)
            if output.closed:
                return
        if not goes_on:
            return
        time.sleep(0.2)
