"""What the wait graph proves, whom it names, and how it times each wait."""

import timeit
from dataclasses import replace
from time import process_time

import pytest

from rankguard.cli.render.verdicts import verdict_text
from rankguard.diagnosis.diagnose import concern
from rankguard.diagnosis.snapshot import HostState, Limits
from rankguard.guard.frameworks.mpi.traits import traits
from rankguard.runs.records import verdict_record
from rankguard.wire.kinds import CallKind
from rankguard.wire.rank.report import ANY, Buffer, Call, Progress, Traffic
from snapshots import HOUR, asleep, blamed, crashed, diagnose, rank, snapshot, wait_on, waiting
from testbed import reports

HARD = Limits(collective=6)
LEFT = asleep(5, stage="left")


def message(method, peer, tag=0, **fields):
    kind = CallKind.SEND if "send" in method.lower() else CallKind.RECEIVE
    usual = {"where": f"halo.py:{len(method)}", "group": 1, "members": "0-2", "age_s": 5}
    return Call(f"comm.{method}", kind, peer=peer, tag=tag, **{**traits(method), **usual, **fields})


def receiving(peer, tag=0, **fields):
    return asleep(5, call=message("recv", peer, tag), **fields)


def sent(peer, tag=0, group=1):
    return (Traffic(group, peer, sent=1, sent_tags=tag),)


def sending(peer, tag=0, **fields):
    return asleep(5, call=message("Send", peer, tag), traffic=sent(peer, tag), **fields)


def on_requests(*calls, needs_all=True, **fields):
    wait = wait_on(*calls, operation="Request.Wait", needs_all=needs_all)
    return asleep(5, waits=(wait,), **fields)


def with_hosts(job, **hosts):
    return replace(job, hosts={**job.hosts, **hosts})


def text(*ranks, **fields):
    return verdict_text(verdict_record(diagnose(snapshot(*ranks, **fields))))


def test_cycle_is_drawn_with_the_tag_that_nearly_matches_and_its_victim_is_not_named():
    ranks = waiting(5, "0-2"), receiving(2, 7), receiving(1, 9, traffic=sent(1, 8))
    assert blamed(*ranks) == ("deadlock", [1, 2])
    drawn = [" ".join(line.split()) for line in text(*ranks).splitlines()]
    assert drawn[2:6] == [
        "Who waits for whom:",
        "rank 1 in comm.recv with tag 7 at halo.py:4 --> rank 2",
        "rank 2 in comm.recv with tag 9 at halo.py:4 --> rank 1",
        "Rank 2 has sent rank 1 a message with tag 8, not 7.",
    ]


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        ([receiving(1), receiving(0, traffic=sent(0, group=2))], "on another communicator"),
        ([receiving(1), receiving(0), asleep(traffic=sent(0))], "expects one from rank 1"),
        ([sending(1, 3), receiving(0, 4)], "expects a message with tag 4, not 3"),
        ([sending(1), sending(0)], "not buffered waits for its receive"),
        ([receiving(0)], "waits for itself"),
    ],
)
def test_deadlock_says_what_is_amiss(ranks, words):
    assert words in text(*ranks)


def test_minority_is_named_where_all_are_in_the_cycle():
    first, second = waiting(5, "0-2", group=2, seq=1), waiting(5, "0-2", group=3, seq=1)
    assert blamed(first, first, second) == ("deadlock", [2])
    assert "different communicators" in text(first, first, second)
    assert blamed(receiving(1), receiving(2), receiving(0)) == ("deadlock", [0, 1, 2])


@pytest.mark.parametrize(
    "peer",
    [
        receiving(0, traffic=sent(0)),
        receiving(ANY),
        receiving(0, has_free_thread=True),
        receiving(0, unguarded=True),
        receiving(0, messages_are_known=False),
        receiving(0, state="T"),
        asleep(5, call=message("recv", 0, age_s=0.3)),
        asleep(5, waits=(wait_on(message("recv", 0), main=False),)),
        asleep(5, waits=(wait_on(message("recv", 0)), wait_on(message("recv", 2), main=False))),
        on_requests(message("Irecv", 0), message("Irecv", 2), needs_all=False),
        on_requests(message("Isend", 0, 5), message("Irecv", 2), traffic=sent(0, 5)),
        waiting(5, "0-2", operation="comm.Bcast", root=2, root_rank=2),
        waiting(5, "0-2", kind=CallKind.NAMED, needs_peers=True),
    ],
    ids=[
        "has a message on its way",
        "takes any source",
        "has a second thread",
        "is unguarded",
        "has lost count",
        "is stopped",
        "has only just begun to wait",
        "only listens",
        "has a thread that a free rank can wake",
        "waits for any request",
        "may have had its send buffered",
        "needs only the root",
        "is in a call that is not counted",
    ],
)
def test_no_deadlock_is_claimed_with_a_peer_that(peer):
    assert blamed(receiving(1), receiving(0), asleep(5)) == ("deadlock", [0, 1])
    assert blamed(receiving(1), peer, asleep(5)) is None


def test_posted_receive_frees_a_send():
    assert blamed(sending(1), sending(0)) == ("deadlock", [0, 1])
    assert blamed(sending(1), sending(0, posted=(message("Irecv", ANY, ANY),))) is None


def test_waits_must_have_been_seen_at_the_same_time():
    job = snapshot(receiving(1), receiving(0))
    assert diagnose(with_hosts(job, n0=HostState(report_age_s=4.5))) is None


def test_receive_from_a_rank_that_has_left_needs_no_timeout():
    assert blamed(receiving(1), LEFT, asleep(5)) == ("early_exit", [1])
    assert blamed(receiving(ANY), LEFT, LEFT) == ("early_exit", [1, 2])
    assert blamed(receiving(ANY), LEFT, asleep(5)) is None
    assert blamed(receiving(1), reports.amended(LEFT, traffic=sent(0))) is None
    assert blamed(asleep(5, waits=(wait_on(message("recv", 1), main=False),)), LEFT) is None
    assert blamed(asleep(5, call=message("iprobe", 1), has_free_thread=True), LEFT) is None


def reducing(count, datatype="MPI_DOUBLE", age_s=5):
    buffer = Buffer(count, datatype, 8 * count)
    return waiting(age_s, "0-2", operation="comm.Allreduce", buffer=buffer)


def got_through(report):
    return reports.amended(report, waits=(), recent=(replace(report.calls.recent[0], open=False),))


def test_unequal_buffers_are_given_by_side_once_nothing_else_explains_the_wait():
    large, small = reducing(100_000), reducing(10)
    said = text(large, large, got_through(small))
    assert "rank 2 gave 10 of MPI_DOUBLE (80 bytes)" in said
    assert "ranks 0-1 gave 100,000 of MPI_DOUBLE" in said
    assert blamed(small, reducing(10, "MPI_LONG"), small) == ("collective_mismatch", [1])
    assert blamed(small, reducing(10, ""), small) is None
    assert blamed(large, small, asleep(5)) is None
    assert blamed(*map(got_through, (large, large, small))) is None
    assert blamed(reducing(10**8), reducing(10**8), small) is None


def test_truncation_is_blamed_on_the_odd_buffer_and_another_error_is_a_crash():
    def failed(words):
        return reports.amended(crashed(words, 1), recent=got_through(reducing(10)).calls.recent)

    others = reducing(10, age_s=0.1), reducing(99, age_s=0.1)
    assert blamed(failed("MPI_ERR_TRUNCATE"), *others) == ("collective_mismatch", [2])
    assert blamed(failed("KeyError"), *others) == ("crash", [0])


def horovod(*names, **fields):
    return waiting(5, kind=CallKind.NAMED, names=names, **{"needs_peers": True, **fields})


def test_eager_call_does_not_match_a_graphs():
    graph = horovod("allreduce/a", operation="train_function")
    assert blamed(graph, horovod("allreduce/*", eager=True)) == ("collective_mismatch", [1])
    # With an idle thread, it is a proof only if this thread is the one that runs the graph.
    unsure = horovod("allreduce/*", eager=True, needs_peers=False)
    assert blamed(graph, unsure) is None
    assert "cannot match" in text(graph, reports.amended(unsure, recent=graph.calls.recent))
    assert blamed(graph, reports.amended(unsure, recent=graph.calls.recent, threaded=True)) is None


def test_join_cannot_stand_in_for_an_allgather():
    joined = asleep(5, call=Call("hvd.join", CallKind.JOIN, age_s=5))
    assert blamed(horovod("allreduce/a"), joined) is None
    verdict = diagnose(snapshot(horovod("allgather/a", "allreduce/b"), joined))
    assert (verdict.kind, verdict.ranks) == ("collective_mismatch", (1,))
    assert ("sparse_as_dense=True" in verdict.advice, "allow" in verdict.advice) == (True, False)


@pytest.mark.parametrize("is_numbered", [True, False], ids=["MPI", "Horovod"])
def test_early_exit_says_where_the_call_sites_first_differed(is_numbered):
    def calls(*lines):
        return tuple(
            Call("allreduce", where=f"a.py:{line}", group=1, seq=seq * is_numbered, open=False)
            for seq, line in enumerate(lines, 17)
        )

    ranks = (
        reports.amended(waiting(5), recent=calls(5, 9, 5, 5)),
        reports.amended(LEFT, recent=calls(5, 5, 5, 5)),
    )
    assert "first differed" in text(*ranks)
    assert "rank 0 called allreduce at a.py:9" in diagnose(snapshot(*ranks)).advice
    assert "first differed" not in text(
        reports.amended(ranks[0], recent=ranks[1].calls.recent), ranks[1]
    )


def test_call_that_is_still_awaited_is_not_where_the_sites_differed_earlier():
    def submitted(where, **fields):
        rank = waiting(5, where=where, **fields)
        return reports.amended(rank, recent=(replace(rank.calls.recent[0], open=False),))

    said = text(submitted("a.py:5"), submitted("a.py:9", operation="comm.Barrier"))
    assert ("cannot match" in said, "first differed" in said) == (True, False)


@pytest.mark.parametrize(("lines", "is_said"), [((5, 9), True), ((9, 9), False)])
def test_roots_own_line_is_a_difference_only_if_it_has_used_the_others(lines, is_said):
    def calls(*lines):
        return tuple(
            Call("bcast", where=f"a.py:{line}", group=1, seq=seq, root=0, open=False)
            for seq, line in enumerate(lines, 17)
        )

    ranks = (
        reports.amended(waiting(5), recent=calls(*lines)),
        reports.amended(LEFT, recent=calls(5, 5)),
    )
    assert ("first differed" in text(*ranks)) == is_said


def test_tie_points_to_neither_side():
    usual, odd = waiting(5), waiting(5, operation="comm.Barrier")
    tie = diagnose(snapshot(odd, usual))
    assert (tie.ranks, "Look first" in tie.summary) == ((1,), False)
    assert "either may be wrong: rank 0 on n0, or rank 1 on n1" in tie.summary
    usual, odd = waiting(5, "0-2"), waiting(5, "0-2", operation="comm.Barrier")
    assert "Look first at rank 0" in diagnose(snapshot(odd, usual, usual)).summary


def test_long_work_in_one_group_hides_no_hang_in_another():
    working, other = asleep(quiet_s=0), waiting(700, "2-3", group=2)
    assert blamed(working, waiting(), other, asleep(700)) == ("hang", [3])


def test_collective_deadline_bounds_no_message():
    met = waiting(9).calls.waits[0].calls[0]
    both = asleep(9, waits=(wait_on(met, message("Irecv", 1)),), issued={1: 21})
    assert blamed(asleep(call=message("recv", 1, age_s=HOUR)), rank(), limits=HARD) is None
    assert blamed(both, rank({1: 21}), limits=HARD) is None
    assert blamed(both, rank({1: 20}), limits=HARD) == ("hang", [1])


def test_step_deadline_follows_messages_to_the_rank_that_owes_one():
    step = Limits(step=3)
    halo = on_requests(message("Irecv", 1), message("Irecv", 2))
    assert blamed(halo, asleep(5, traffic=sent(0)), asleep(5), limits=step) == ("hang", [2])
    polling = wait_on(message("iprobe", 2), main=False, needs_all=False)
    master = asleep(5, waits=(polling,), has_free_thread=True)
    assert blamed(master, asleep(5), asleep(5), limits=step) == ("hang", [2])
    listener = asleep(5, waits=(wait_on(message("recv", ANY), main=False),))
    assert blamed(waiting(5), listener, asleep(5), limits=step) == ("hang", [1])


def test_where_issuing_never_blocks_the_culprit_has_issued_fewest():
    def issued(count, **fields):
        return asleep(progress=(Progress(7, count, is_asynchronous=True),), **fields)

    spinning = {"quiet_s": 0}
    assert blamed(issued(43, **spinning), issued(40), issued(41, **spinning)) == ("hang", [1])
    assert blamed(issued(43), issued(40, **spinning), issued(41)) is None


LATE = HostState(report_age_s=2.4, silent=True)
RECOVERING = HostState(recovered_s=0, outage_s=2.5)


@pytest.mark.parametrize("host", [LATE, RECOVERING], ids=["late", "recovering"])
@pytest.mark.parametrize("limits", [HARD, Limits(step=6)], ids=["collective", "step"])
def test_late_host_holds_back_only_what_depends_on_it(host, limits):
    victim = waiting(7, "0-2")
    job = snapshot(victim, asleep(7), victim, limits=limits)
    assert diagnose(with_hosts(job, n2=host)).ranks == (1,)
    assert diagnose(with_hosts(job, n1=host)) is None
    assert diagnose(with_hosts(snapshot(victim, victim, victim, limits=limits), n2=host)) is None


def test_late_rank_is_not_blamed_beside_the_culprit():
    job = snapshot(waiting(7, "0-2"), asleep(7), rank(), limits=HARD)
    assert diagnose(with_hosts(job, n2=LATE)).ranks == (1,)


def test_outages_excuse_a_rank_that_they_may_have_held_up_but_not_for_ever():
    def job(age_s, culprit):
        return snapshot(waiting(age_s, "0-2"), culprit, waiting(age_s, "0-2"), limits=HARD)

    assert diagnose(with_hosts(job(7, asleep(0.5)), n2=RECOVERING)) is None
    assert diagnose(with_hosts(job(12, asleep(0.5)), n2=RECOVERING)).ranks == (1,)
    assert diagnose(with_hosts(job(12, asleep(12)), n1=RECOVERING)).ranks == (1,)


@pytest.mark.parametrize(
    ("hosts", "has_gpus", "named"),
    [(("n0", "n0"), False, []), (("n0", "n1"), False, ["network"]), (("n0", "n0"), True, ["GPU"])],
)
def test_advice_names_only_what_the_job_has_and_no_rank_of_equals(hosts, has_gpus, named):
    stall = concern(replace(snapshot(waiting(), waiting(), has_gpus=has_gpus), host_of=hosts))
    assert "singles no rank out" in stall.summary
    assert [word for word in ("network", "GPU", "ank 0") if word in stall.advice] == named


def test_ranks_in_unlike_calls_are_not_said_to_be_inside_one():
    odd = reports.amended(waiting(operation="comm.Barrier"), threaded=True, has_free_thread=True)
    assert "inside" not in concern(snapshot(waiting(), odd)).summary


def test_firewall_is_not_suspected_on_one_machine():
    joining = rank(stage="joining", stage_s=HOUR)
    job = snapshot(joining, joining)
    assert "firewall" in diagnose(job).advice
    assert "firewall" not in diagnose(replace(job, host_of=("n0", "n0"))).advice


@pytest.mark.parametrize("shape", ["ring", "any source", "pairs"])
def test_work_is_linear_in_the_ranks_and_the_report_fits_a_screen(shape):
    def timed(size):
        ranks = {
            "ring": lambda n: receiving((n + 1) % size),
            "any source": lambda _: asleep(5, call=message("recv", ANY, members=f"0-{size - 1}")),
            "pairs": lambda n: waiting(9, f"{n}-{n + 1}", group=n + 2) if n % 2 == 0 else asleep(9),
        }[shape]
        job = snapshot(*map(ranks, range(size)), limits=HARD)
        verdicts = []
        # This counts only the process's own CPU time, and holds the garbage collector off.
        cpu_s = timeit.timeit(lambda: verdicts.append(diagnose(job)), timer=process_time, number=1)
        assert len(verdict_text(verdict_record(verdicts[0])).splitlines()) < 25
        return cpu_s

    assert timed(4000) < 30 * timed(400) + 0.1
