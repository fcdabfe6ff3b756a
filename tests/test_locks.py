"""Locks on a file system whose `flock` fails, or that other hosts do not see."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import pytest

from lm import locks
from lm.data import Corpus, tokenize_corpus
from lm.errors import Unavailable, UserError
from lm.text import ByteTokenizer
from lm.training import Checkpoints
from lm.training.logs import RunLog
from lm.training.processes import run_lock

BEAT = 0.3
OWNER = f"""
import errno, fcntl, sys
from lm import locks

def refuse(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock, locks.BEAT_SECONDS = refuse, {BEAT / 3}
with locks.hold(sys.argv[1]):
    print("held", flush=True)
    sys.stdin.readline()
    print(locks.is_lost(sys.argv[1]))
"""


def refuse_flock(monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)


@pytest.fixture(autouse=True)
def no_flock(monkeypatch, tmp_path):
    refuse_flock(monkeypatch, errno.ENOSYS)
    monkeypatch.setattr(locks, "BEAT_SECONDS", BEAT)
    monkeypatch.setenv("LM_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def start_owner():
    """Starts a process that holds a lock. The lock says nothing of its host or its id."""
    started = []

    def start(path):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen([sys.executable, "-c", OWNER, path], text=True, **pipes))
        assert started[-1].stdout.readline() == "held\n"
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def enter(workdir):
    with run_lock(workdir):
        pass


def test_a_live_run_keeps_its_lock_and_a_killed_one_loses_it(tmp_path, start_owner, monkeypatch):
    owner = start_owner(tmp_path / ".lock")
    for code in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
        refuse_flock(monkeypatch, code)
        with pytest.raises(UserError, match="another run is using it"):
            enter(tmp_path)
    owner.kill()
    enter(tmp_path)
    assert not any(tmp_path.iterdir())


def test_an_owner_that_stalled_learns_of_its_loss(tmp_path, start_owner):
    owner = start_owner(tmp_path / ".lock")
    owner.send_signal(signal.SIGSTOP)
    with locks.hold(tmp_path / ".lock"):
        owner.send_signal(signal.SIGCONT)
        time.sleep(BEAT)
        lost = owner.communicate("\n")[0] == "True\n"
        assert lost != locks.is_lost(tmp_path / ".lock")  # Even if it was stopped within a beat.


def test_a_run_that_has_lost_its_lock_logs_and_saves_no_more(tmp_path):
    with run_lock(tmp_path):
        log = RunLog(tmp_path)
        log.rewind(0)
        (tmp_path / ".lock").write_text("somebody 1")
        with pytest.raises(UserError, match="taken over"):
            log.write({"step": 1})
        checkpoints = Checkpoints(tmp_path)
        checkpoints.save(1, {"x": jnp.ones(1)}, lambda: None)  # As if begun before the loss.
        with pytest.raises(UserError, match="taken over"):
            checkpoints.wait()
    assert checkpoints.steps() == []
    assert (tmp_path / "metrics.jsonl").read_bytes() == b""


def test_a_flock_that_other_hosts_do_not_see_is_not_trusted(tmp_path, start_owner, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    mounts = f"/dev/a / ext4 rw 0 0\nmds:/fs {tmp_path}/my\\040fs lustre rw,localflock 0 0\n"
    (tmp_path / "mounts").write_text(mounts)
    monkeypatch.setattr(locks, "_MOUNTS", tmp_path / "mounts")
    start_owner(tmp_path / "my fs/run/.lock")
    with pytest.raises(UserError, match="another run is using it"):
        enter(tmp_path / "my fs/run")


def test_tokenizing_waits_for_a_live_builder_and_not_for_a_dead_one(start_owner):
    corpus = Corpus.from_text("some text")
    entry = tokenize_corpus(corpus, ByteTokenizer()).directory
    entry.rename(entry.with_suffix(".partial"))
    owner = start_owner(entry.with_suffix(".lock"))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(tokenize_corpus, corpus, ByteTokenizer())
        time.sleep((locks.SILENT_BEATS + 2) * BEAT)
        done_early = waiting.done()
        owner.kill()
        assert waiting.result(30).read(0, 9).tolist() == list(b"some text")
    assert not done_early
    assert list(entry.parent.iterdir()) == [entry]


def test_a_builder_that_was_taken_for_dead_publishes_nothing(tmp_path):
    class Overtaken(ByteTokenizer):
        def encode(self, text):
            next(tmp_path.glob("cache/tokens/*.lock")).write_text("somebody 1")
            return super().encode(text)

    with pytest.raises(Unavailable, match="took over"):
        tokenize_corpus(Corpus.from_text("some text"), Overtaken())
    assert not list(tmp_path.rglob("store.json"))
