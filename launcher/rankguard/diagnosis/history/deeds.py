"""Partings that the ranks' tallies show. Each function asks whether `one` did what `peer` did not.

Ranks may differ to no harm, as when one of them saves. So each also asks whether that difference
would leave the two where they are.
"""

from __future__ import annotations

import re

from rankguard.diagnosis import libraries
from rankguard.diagnosis.history.course import Course, Parting
from rankguard.wire.encoding.ranges import counted
from rankguard.wire.host.evidence import Block, Jump
from rankguard.wire.libraries import Mistake
from rankguard.wire.rank.history import ALL_PARAMETERS, TRAINING, Deed, Tally

_MOST_JUMPS = 3
_ON_RANK = re.compile(r"(?i)rank|main_proc|is_main|master|chief|process_(index|zero)|global_zero")


def _lead(one: Course, peer: Course) -> int:
    return one.count(Deed.BACKWARD) - peer.count(Deed.BACKWARD)


def _how_often(tally: Tally, one: Course, peer: Course) -> str:
    """Ends a sentence on what `one` did."""
    theirs = peer.like(tally).count
    if not theirs:
        times = f" {tally.count:,} times, first" if tally.count > 1 else ""
        when = (times + one.at_step(tally.first_step)).removesuffix(", first")
        return f"{when}, unlike rank {peer.rank}"
    last = one.at_step(tally.last_step)
    return f" {tally.count:,} times to rank {peer.rank}'s {theirs:,}{last and ', last'}{last}"


def stopped(one: Course, peer: Course) -> Parting | None:
    tally = one.surplus(Deed.STOPPED, peer)
    if tally is None:
        return None
    text = f"{tally.what} on rank {one.rank}{one.at_step(tally.last_step)}, and not on rank"
    return Parting(one.rank, f"{text} {peer.rank}.", Mistake.LONE_STOP)


def missed_parameters(one: Course, peer: Course) -> Parting | None:
    is_level = _lead(one, peer) <= 0
    return last_pass_missed(one) if is_level and one.surplus(Deed.MISSED, peer) else None


def last_pass_missed(one: Course) -> Parting | None:
    tally = one.latest(Deed.BACKWARD, Deed.MISSED)
    if tally is None or tally.deed != Deed.MISSED:
        return None
    said = f"Rank {one.rank}'s backward pass{one.at_step(tally.last_step)} ({tally.where})"
    if tally.what == ALL_PARAMETERS:
        text = f"{said} reached none of the model's parameters, and so reduced nothing."
        return Parting(one.rank, text, Mistake.DETACHED_LOSS)
    text = f"{said} did not reach {tally.what}, and so left gradients unreduced."
    return Parting(one.rank, text, Mistake.UNUSED_PARAMETERS)


def short_stream(one: Course, peer: Course) -> Parting | None:
    theirs, last = peer.latest(Deed.DREW, Deed.RAN_DRY), one.latest(Deed.DREW, Deed.RAN_DRY)
    if theirs is None or last is None:
        return None
    if last.where == theirs.where and not last.number and theirs.number:
        text = f"Rank {one.rank}'s loader at {last.where} gave no batch at all."
        return Parting(one.rank, text, Mistake.NO_BATCH)
    own, ended = one.like(theirs, Deed.RAN_DRY), peer.like(theirs, Deed.RAN_DRY)
    # A loader that reads ahead runs dry while its last batch is still to be trained on.
    reads_ahead = theirs == ended and theirs.what == TRAINING and _lead(one, peer) < 0
    length = max(theirs.number, ended.number)
    if not own.count or own.count + reads_ahead <= ended.count or own.number >= length:
        return None
    text = (
        f"Rank {one.rank}'s loader at {own.where} ran dry after {counted(own.number, 'batch')}, "
        f"and rank {peer.rank}'s gave {'' if length == ended.number else 'at least '}{length:,}."
    )
    mistake = Mistake.SHORT_STREAM if own.what == TRAINING else Mistake.SHORT_EVALUATION
    return Parting(one.rank, text, mistake)


def shorter_epochs(one: Course, peer: Course) -> Parting | None:
    """Each is in a call that the other makes too, but at a batch that now falls at another step."""
    history = one.report.calls.history
    own = next((t for t in history if (t.deed, t.what) == (Deed.RAN_DRY, TRAINING)), None)
    if own is None or not own.number < (theirs := peer.like(own)).number:
        return None
    ours, other = one.like(own, Deed.DREW), peer.like(own, Deed.DREW)
    is_level = (ours.number, ours.last_step) == (other.number, other.last_step)
    if is_level or not (_does_so_too(one, peer) and _does_so_too(peer, one)):
        return None
    text = (
        f"Rank {one.rank}'s loader at {own.where} ran dry after {counted(own.number, 'batch')}, "
        f"and rank {peer.rank}'s gave {theirs.number:,}. They have been at different batches since."
    )
    return Parting(one.rank, text, Mistake.SHORT_STREAM)


def _does_so_too(one: Course, peer: Course) -> bool:
    latest = one.latest(Deed.BACKWARD, Deed.EVALUATED, Deed.SAVED)
    is_shared = latest is not None and latest.deed != Deed.BACKWARD and peer.like(latest).count > 0
    return one.call is not None and (is_shared or peer.has_called_at(one.where))


def skipped_batch(one: Course, peer: Course) -> Parting | None:
    tally, lead = one.surplus(Deed.SKIPPED, peer), _lead(one, peer)
    raised = one.caught(peer)
    if raised and tally and lead <= 0 and tally.first_step <= raised.last_step <= tally.last_step:
        return caught(one, peer)
    # Where the two are level, the batches may only have been read ahead.
    has_ended = tally and one.like(tally, Deed.RAN_DRY).count > peer.like(tally, Deed.RAN_DRY).count
    if tally is None or lead > 0 or not (lead or has_ended):
        is_fresh = raised and raised.last_step == one.report.training.step
        return caught(one, peer) if is_fresh and lead < 0 else None
    text = (
        f"Rank {one.rank} drew a batch at {tally.where} and ran no backward pass for it"
        f"{_how_often(tally, one, peer)}."
    )
    loops = [block for block in one.around(tally.where) if block.is_loop][-1:]
    skips = [(loop, jump) for loop in loops for jump in loop.jumps if not jump.leaves]
    return Parting(one.rank, text + jumps_text(skips), mistake_of(skips))


def caught(one: Course, peer: Course) -> Parting | None:
    tally = one.caught(peer)
    if tally is None:
        return None
    text = (
        f"Rank {one.rank} caught {tally.what} from {tally.where}{_how_often(tally, one, peer)}. "
        "It went on without reducing that batch's gradients."
    )
    is_midway = one.like(Tally(Deed.BACKWARD, tally.where)).count
    return Parting(one.rank, text, Mistake.CAUGHT_MIDWAY if is_midway else Mistake.CAUGHT_ERROR)


def dropped_forward(one: Course, peer: Course) -> Parting | None:
    tally = one.surplus(Deed.DROPPED, peer)
    if tally is None or _lead(one, peer) >= 0:
        return None
    text = (
        f"Rank {one.rank} ran a forward pass with no backward pass{_how_often(tally, one, peer)}."
    )
    skips = [(loop, jump) for loop in peer.path for jump in loop.jumps if not jump.leaves]
    return caught(one, peer) or Parting(one.rank, text + jumps_text(skips), mistake_of(skips))


def kept_gradients(one: Course, peer: Course) -> Parting | None:
    tally, lead = one.surplus(Deed.KEPT, peer), _lead(one, peer)
    if tally is None or not 0 <= lead < one.count(Deed.KEPT) - peer.count(Deed.KEPT):
        return None
    text = f"Rank {one.rank} ran a backward pass under no_sync{_how_often(tally, one, peer)}."
    return Parting(one.rank, text, Mistake.LONE_ACCUMULATION)


def in_hidden_call(one: Course, peer: Course) -> Parting | None:
    """A call that the script does not name, from a line at which the peer makes no such call."""
    hidden = libraries.hidden_call(one.call) if one.call else None
    if hidden is None or peer.has_called_at(one.where):
        return None
    text = f"Only rank {one.rank} came to {one.where}{under_text(one, peer)}. {hidden.cause}"
    return Parting(one.rank, text, hidden.mistake)


def saves_or_evaluates(one: Course, peer: Course) -> Parting | None:
    """Its call is a part of the save or the evaluation that it began last."""
    is_save = one.doing == Deed.SAVED
    tally = one.surplus(Deed.SAVED if is_save else Deed.EVALUATED, peer)
    # On a GPU it may have gone on since, so a line of the deed's own counts too.
    for each in filter(None, (tally, one.surplus(Deed.SAVED, peer))):
        phase = "save" if each.deed == Deed.SAVED else "evaluate"
        is_inside = any(own.name == phase for own in one.report.training.phases)
        is_latest = one.doing == each.deed != peer.doing
        is_its_line = each.where == one.where and (is_latest or not peer.has_called_at(one.where))
        if one.call and ((is_inside and is_latest) or is_its_line):
            return lone_deed(each, one, peer)
    return None


def lone_deed(tally: Tally, one: Course, peer: Course) -> Parting:
    is_save, theirs = tally.deed == Deed.SAVED, peer.like(tally)
    is_in_phase = any(phase.name == "evaluate" for phase in one.report.training.phases)
    if not (is_save or is_in_phase) and theirs.count and theirs.last_step == tally.last_step:
        text = (
            f"Rank {one.rank} ran a forward pass at {tally.where}{_how_often(tally, one, peer)}. "
            "Each communicates, so it needs every rank."
        )
        return Parting(one.rank, text, Mistake.UNEVEN_FORWARDS)
    text = (
        f"Rank {one.rank} began {'a save' if is_save else 'an evaluation'} at {tally.where}"
        f"{under_text(one, peer)}{one.at_step(tally.last_step)}, and rank {peer.rank} did not. "
        f"That {'save' if is_save else 'evaluation'} communicates, so it needs every rank."
    )
    return Parting(one.rank, text, Mistake.LONE_SAVE if is_save else Mistake.LONE_EVALUATION)


def lone_deed_text(one: Course, peer: Course) -> str:
    if found := stopped(one, peer):
        return f"{found.text} "
    for deed, what in ((Deed.SAVED, "a save"), (Deed.EVALUATED, "an evaluation")):
        if one.doing == deed and (tally := one.surplus(deed, peer)):
            began = f"Rank {one.rank} last began {what} at {tally.where}"
            return f"{began}, and rank {peer.rank} did not. "
    return ""


def is_on_rank(branch: Block) -> bool:
    return bool(_ON_RANK.search(branch.text))


def under_text(one: Course, peer: Course) -> str:
    """The peer's stack may be unknown, or past branches that it has taken too."""
    branches = [block for block in one.alone_in(peer) if not block.is_loop]
    branch = min(branches, key=lambda block: not is_on_rank(block), default=None)
    return f" (under {block_text(branch)})" if branch else ""


def block_text(block: Block) -> str:
    return f"`{block.text}` at {block.file}:{block.line}"


def jumps_text(jumps: list[tuple[Block, Jump]]) -> str:
    said = [
        f"{'left' if jump.leaves else 'cut short'} at {loop.file}:{jump.line}"
        + (f", under `{jump.under}`" if jump.under else "")
        for loop, jump in jumps[:_MOST_JUMPS]
    ]
    return f" The loop can be {'; or '.join(said)}." if said else ""


def mistake_of(skips: list[tuple[Block, Jump]]) -> Mistake:
    are_handlers = skips and all(jump.under.startswith("except") for _, jump in skips)
    return Mistake.CAUGHT_ERROR if are_handlers else Mistake.SKIPPED_BATCH
