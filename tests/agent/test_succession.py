import time
from contextlib import ExitStack

from rankguard.remote import bundle
from rankguard.remote.fleet import new_token
from rankguard.remote.link import Link
from rankguard.remote.streams import ProcessStream


def test_agent_ends_those_of_earlier_logins_and_no_other(tmp_path):
    token = new_token()
    greeting = bundle.greeting(str(tmp_path / "scratch"), token, None)
    first, second, third = (bundle.agent_argv("python3", "host", token) for _ in range(3))
    with ExitStack() as stack:

        def start(argv):
            link = Link("host", ProcessStream(argv), greeting, lambda *_: None, 1)
            stack.callback(link.stream.abandon)
            assert link.settled.wait(60)
            return link

        wanted, abandoned = start(second), start(first)
        time.sleep(0.3)
        assert abandoned.greeted
        assert not wanted.closed.is_set()
        start(third)
        assert wanted.closed.wait(60)
        assert abandoned.closed.wait(60)
