"""What each release stored must open, and give what it gave then."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from make_artefacts import ask, losses, read_tokens

import lm
from lm.errors import UserError
from lm.training import manifest
from support import ROOT, call_lm, files_of

FOLDER = Path(__file__).with_name("artefacts")
RECORDED = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}
STOPPED = {path.stem: json.loads(path.read_text()) for path in FOLDER.glob("unfinished/*.json")}
UNSTABLE = ("seconds", "workdir", "warnings")

# Each versioned file, and a command that must read it.
READERS = {
    "llama/config.json": "eval --model=llama",
    "llama/tokenizer/tokenizer.json": "eval --model=llama",
    "llama/checkpoints/3/manifest.json": "eval --model=llama",
    "ngram-bpe/checkpoints/fitted/ngram.json": "eval --model=ngram-bpe",
    "linear/checkpoints/fitted/linear.json": "eval --model=linear",
    "generative/checkpoints/fitted/generative.json": "eval --model=generative",
    "rules/checkpoints/fitted/rules.json": "eval --model=rules",
    "mixture/mixture.json": "eval --model=mixture",
    "int8/quantized.json": "eval --model=int8",
    "index/index.json": "search --index=index --query=king",
    "sweep/sweep.json": "report sweep --output=sweep.html",
    "sweep/results/order-1-*/seed-0.json": "report sweep --output=sweep.html",
    "unfinished/recovery.json": RECORDED[lm.__version__]["resume"]["command"],
    "tokens/store.json": "",
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folders = {release: tmp_path_factory.mktemp("artefacts") for release in RECORDED}
    for release, folder in folders.items():
        shutil.unpack_archive(FOLDER / f"{release}.tar.xz", folder)
    return folders


@pytest.fixture
def in_a_copy(release, unpacked, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(unpacked[release], tmp_path / "copy"))


def assert_holds(found, recorded):
    """`found` has all that was recorded, and may have more fields."""
    if isinstance(recorded, dict):
        for key in recorded.keys() - set(UNSTABLE):
            assert_holds(found[key], recorded[key])
    elif isinstance(recorded, list):
        for pair in zip(found, recorded, strict=True):
            assert_holds(*pair)
    elif isinstance(recorded, float):
        assert found == pytest.approx(recorded, rel=1e-4, abs=1e-5)
    else:
        assert found == recorded


@pytest.mark.parametrize(
    ("release", "command"),
    [(release, command) for release in RECORDED for command in RECORDED[release]["answers"]],
    ids=lambda text: text[:40],
)
def test_a_stored_artefact_gives_its_recorded_scores(release, command, unpacked, monkeypatch):
    monkeypatch.chdir(unpacked[release])
    assert_holds(ask(command), RECORDED[release]["answers"][command])


@pytest.mark.parametrize("release", RECORDED)
def test_stored_tokens_open(release, unpacked, monkeypatch):
    monkeypatch.chdir(unpacked[release])
    assert read_tokens() == RECORDED[release]["tokens"]


@pytest.mark.parametrize("release", RECORDED)
def test_an_unfinished_run_resumes_by_the_same_command(release, in_a_copy):
    resume, done = RECORDED[release]["resume"], len(losses("unfinished"))
    assert 0 < done < len(resume["losses"])
    assert f"Resuming from step {done} " in call_lm(*shlex.split(resume["command"])).stderr
    assert losses("unfinished") == pytest.approx(resume["losses"], rel=1e-3)


@pytest.mark.parametrize("release", [lm.__version__])
@pytest.mark.parametrize("file", READERS)
def test_a_newer_format_is_refused_and_left_alone(file, in_a_copy):
    (path,) = Path().glob(file)
    saved = json.loads(path.read_text()) | {"format": 1000}
    if path.name == "manifest.json":  # With a wrong hash it would be damaged, and not newer.
        del saved["sha256"]
        saved["sha256"] = manifest._signature(saved)
    path.write_text(json.dumps(saved))
    before, words = files_of(path.parent), shlex.split(READERS[file])
    if words:
        data = ["--data=reviews.csv"] if words[0] == "eval" else []
        assert re.search("newer.*Upgrade lm", call_lm(*words, *data, status=2).stderr)
    else:
        with pytest.raises(UserError, match=r"newer.*Upgrade lm"):
            read_tokens()
    assert path.read_bytes() == before[path]
    assert before.keys() <= files_of(path.parent).keys()


def test_each_format_is_stored_and_documented(unpacked):
    paths = [path for file in READERS for path in unpacked[lm.__version__].glob(file)]
    stored = {path.name: json.loads(path.read_text())["format"] for path in paths}
    rows = re.findall(r"\| `(\S+\.json)` \| (\d+) \|", (ROOT / "docs" / "formats.md").read_text())
    documented = {name.replace("N", "0"): int(version) for name, version in rows}
    assert documented.keys() == stored.keys()
    assert all(documented[name] >= version for name, version in stored.items())
    writers = [file for file in (ROOT / "lm").rglob("*.py") if "\nFORMAT = " in file.read_text()]
    assert len(writers) == len(READERS) - 1, "A format is missing. (A sweep's two share a module.)"


@pytest.mark.parametrize(
    ("release", "run"), [(release, run) for release in STOPPED for run in STOPPED[release]]
)
def test_a_stopped_run_scores_alike_and_ends_alike(release, run, tmp_path, monkeypatch):
    shutil.unpack_archive(FOLDER / "unfinished" / f"{release}.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    recorded, done = STOPPED[release][run], len(losses(run))
    assert 0 < done < len(recorded["losses"])
    assert_holds(ask(recorded["question"]), recorded["before"])
    assert f"Resuming from step {done} " in call_lm(*shlex.split(recorded["command"])).stderr
    assert losses(run) == pytest.approx(recorded["losses"], rel=1e-3)
    assert_holds(ask(recorded["question"]), recorded["after"])
