import os
import shutil
import signal
import sys

import pytest

from rankguard.agent import boot
from rankguard.cli.main import main
from rankguard.remote import bundle
from rankguard.runs.directory import RunDirectory
from support import JOBS, STORED, need
from testbed import hosts
from testbed.lab import Lab


def pytest_configure():
    # A shell ignores these for `nohup make test &`, and every job would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_collection_modifyitems(items):
    for item in items:
        if {"local", "cluster"} & set(item.fixturenames) or item.get_closest_marker("soak"):
            item.add_marker(pytest.mark.slow)


def _used(lab):
    """Every test that runs a job also proves that nothing outlives it."""
    with lab:
        shutil.copytree(JOBS, lab.work, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__*"))
        lab.work.chmod(0o755)
        lab.env["OMPI_MCA_mpi_yield_when_idle"] = "1"  # other tests share the cores
        yield lab
        try:
            hosts.wait_for(lambda: not lab.leftovers(), "the job's processes to end", 20)
        except TimeoutError:
            pytest.fail(f"left running: {lab.leftovers()}")


@pytest.fixture
def local():
    yield from _used(Lab())


@pytest.fixture(scope="session")
def code_cache(tmp_path_factory):
    """What a host's /tmp holds after its first job. Compiling it anew is a quarter of a test."""
    folder = tmp_path_factory.mktemp("code")
    digest, sources = bundle.load()
    boot.cached_archive(str(folder), digest, lambda: sources)
    (cache,) = folder.iterdir()
    return cache


@pytest.fixture
def cluster(request, code_cache):
    need(os.geteuid() == 0, "hosts in namespaces need root")
    for tool in hosts.TOOLS:
        need(shutil.which(tool), f"{tool} is not installed")
    wanted = getattr(request, "param", 3)  # This is the workers, or those and whether on IPv6.
    with hosts.Cluster(*wanted if isinstance(wanted, tuple) else [wanted]) as made:
        for name in made.names:
            shutil.copytree(code_cache, made.root(name) / "tmp" / code_cache.name)
        yield made


@pytest.fixture
def remote(cluster):
    yield from _used(Lab(cluster))


@pytest.fixture
def old_run(tmp_path):
    """A copy of a run that the first release wrote."""
    return RunDirectory(shutil.copytree(STORED / "run-format-1", tmp_path / "old"))


@pytest.fixture
def command(monkeypatch, capfd):
    """Runs `rankguard` in this process, and gives its exit status, output and errors."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["rankguard", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capfd.readouterr()

    return run
