import json
import shlex
import shutil
import sys
import time
from pathlib import Path

import jax  # noqa: F401  (It reads the environment before a test changes that.)
import pytest

ORDINARY_TOOLS = ("bash", "cat", "chmod", "cp", "grep", "mkdir", "mktemp", "rm", "tail", "touch")


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    """Makes stand-in programs, on a PATH where the real gcloud, kubectl and sbatch cannot be."""
    directory = tmp_path / "bin"
    directory.mkdir()
    for tool in ORDINARY_TOOLS:
        (directory / tool).symlink_to(shutil.which(tool))
    monkeypatch.setenv("PATH", str(directory))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")  # This process keeps its four. A run's has one.

    def write(name, body):
        path = directory / name
        path.write_text(f"#!{directory / 'bash'}\n{body}\n")
        path.chmod(0o755)
        return str(path)

    return write


@pytest.fixture
def awkward():
    """Flags that hold whatever a shell, Slurm or Kubernetes might act on."""
    return [
        '--config.data.train=it\'s "$HOME" ${HOME} $(touch hacked) `touch hacked` $$ $(LM_INDEX) $',
        "--config.data.valid=%j 100%% {0} * ~ ! \\ \\n ; & é 語",
        "--config.data.text_field=one\r\n#SBATCH --hold\nEND_OF_SCRIPT\n\t'\\x41\x1b\u2028\n",
        "--config.data.label_field",
        " two words ",
        "--config.freeze",
        "",
    ]


class FakeTrain:
    """`python` runs fake_train.py in place of `-m lm train`; the rest reads what it recorded."""

    def __init__(self, record, program):
        script = Path(__file__).with_name("fake_train.py")
        real, fake = shlex.quote(sys.executable), shlex.join([sys.executable, "-S", str(script)])
        # Only a local work directory may be looked at.
        other = f'[[ $1 == -c ]] && {{ [[ $3 == gs://* ]] && exit; exec {real} "$@"; }}'
        self.python = program("fake", f'{other}\nexec {fake} "$@"')
        self.record = record
        record.mkdir()

    def flags(self, plan="0", workdir="run"):
        return [f"--workdir={workdir}", f"--record={self.record}", f"--plan={plan}"]

    def calls(self):
        return [json.loads(file.read_text()) for file in sorted(self.record.glob("*.json"))]

    def signals(self):
        return [json.loads(file.read_text()) for file in sorted(self.record.glob("*.signals"))]

    def wait_for(self, count):
        deadline = time.monotonic() + 60
        while len(calls := self.calls()) < count:
            assert time.monotonic() < deadline, f"Only {len(calls)} of {count} processes started."
            time.sleep(0.02)
        return calls


@pytest.fixture
def train(tmp_path, program):
    return FakeTrain(tmp_path / "record", program)
