"""The head's end of a connection, against an agent that says what the test tells it to."""

import logging
import queue
import sys

import pytest

from rankguard.remote import bundle
from rankguard.remote.link import AgentError, Closed, Link
from rankguard.remote.streams import ProcessStream
from rankguard.wire.host.control import End, Status
from rankguard.wire.rank.report import Alert, RankReport
from testbed import reports


def hear(script):
    news = queue.SimpleQueue()
    stream = ProcessStream(["sh", "-c", script])
    link = Link("n1", stream, b"\n", lambda _, each: news.put(each), 0.01)
    answer = link.ask(End())
    return list(iter(lambda: news.get(timeout=20), Closed())), answer


def test_host_is_sent_the_source_only_for_its_first_agent(tmp_path):
    def start_agent():
        stream = ProcessStream(bundle.agent_argv(sys.executable, "n1", "token"))
        sent, write = [], stream.write
        stream.write = lambda data: (sent.append(data), write(data))
        link = Link("n1", stream, bundle.greeting(str(tmp_path), "token", 30), lambda *_: None, 30)
        try:
            assert link.settled.wait(60)
            assert link.greeted, link.complaint
        finally:
            stream.finish()
            assert link.closed.wait(60)
        return sent.count(bundle.sources_line())

    assert [start_agent(), start_agent()] == [1, 0]


def test_bad_report_costs_only_itself_and_earns_an_alert():
    news, _ = hear(
        """echo 'Welcome to n1!'; echo '{"type":"Hello"}'; echo garbage
        echo '{"type":"Update","ranks":[1,2],"changes":{"step":{"0":2.5,"1":3}}}'"""
    )
    assert [type(each) for each in news] == [Alert, Status, Alert]
    assert news[1].ranks == (RankReport(1), reports.report(2, step=3))
    assert (news[2].code, "RankReport.step" in news[2].detail) == ("internal", True)


def test_agent_is_told_to_start_over_once_an_update_is_missed():
    news, _ = hear(
        """echo '{"type":"Hello"}'; echo '{"type":"Update","ranks":[1]}'
        echo '{"type":"Update","serial":2,"changes":{"step":{"0":5}}}'
        while read -r line; do case $line in *StartOver*) break;; esac; done
        echo '{"type":"Update","ranks":[1],"changes":{"step":{"0":6}}}'"""
    )
    assert [each.ranks[0].training.step for each in news] == [0, 6]


def test_agents_standard_error_is_logged_and_its_death_fails_what_was_asked(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rankguard"), "handlers", [])
    caplog.set_level(logging.INFO, "rankguard")
    _, answer = hear("""echo '{"type":"Hello"}'; echo 'last words' >&2""")
    assert "n1: stderr: last words" in caplog.text
    with pytest.raises(AgentError):
        answer.result(20)
