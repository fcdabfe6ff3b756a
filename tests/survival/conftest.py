"""Real processes and real signals. With `--full`, each test runs at its full length."""

import socket
import subprocess
import time

import pytest

from lm.training import read_rows
from support import LM, made_up_prose, train_flags, user_environment


class Runs:
    """Starts `lm train` on one corpus, and ends whatever it has started."""

    def __init__(self, corpus, logs, steps):
        self.corpus, self._logs, self.steps, self._started = corpus, logs, steps, []

    def flags(self, workdir, **overrides):
        settings = {"train__steps": self.steps, "train__checkpoint_every": self.steps // 6}
        settings["train__eval_every"] = self.steps // 3
        return train_flags(workdir, self.corpus, **settings | overrides)

    def spawn(self, command, **environment):
        log = self._logs / f"{len(self._started)}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [*map(str, command)], stdout=file, stderr=file, env=user_environment(**environment)
            )
        process.log = log
        self._started.append(process)
        return process

    def start(self, workdir, *flags, environment=None, **overrides):
        command = [*LM, "train", *self.flags(workdir, **overrides), *flags]
        return self.spawn(command, **environment or {})

    def start_pair(self, workdir, second=None, flags=(), environments=(None, None), **overrides):
        peers = [f"--coordinator=127.0.0.1:{self.free_port()}", "--num_processes=2", *flags]
        return [
            self.start(workdir, *peers, f"--process_id={i}", environment=environments[i], **own)
            for i, own in enumerate([overrides, overrides | (second or {})])
        ]

    def finish(self, *processes, status=0):
        """Waits for the processes, checks their status, and gives what they printed."""
        statuses = [process.wait(300) for process in processes]
        printed = "".join(process.log.read_text() for process in processes)
        assert statuses == [status] * len(processes), printed
        assert "Traceback" not in printed, printed
        return printed

    def wait_until(self, process, condition):
        """Returns False if the process ends first."""
        deadline = time.monotonic() + 300
        while not condition():
            if process.poll() is not None:
                return False
            assert time.monotonic() < deadline, process.log.read_text()
            time.sleep(0.002)
        return True

    def wait_for_step(self, process, workdir, step):
        reached = self.wait_until(
            process, lambda: len(read_rows(workdir / "metrics.jsonl")) >= step
        )
        assert reached, process.log.read_text()

    @staticmethod
    def free_port():
        with socket.create_server(("127.0.0.1", 0)) as server:
            return server.getsockname()[1]

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def steps():
    return 300


@pytest.fixture(scope="module")
def runs(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("survival")
    (folder / "corpus.txt").write_text(made_up_prose(600))
    runs = Runs(folder / "corpus.txt", folder, steps)
    yield runs
    runs.close()


@pytest.fixture(scope="module")
def unbroken(runs, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    runs.finish(runs.start(workdir))
    return workdir
