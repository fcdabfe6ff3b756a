"""Runs and corpora at gs:// paths: the real gcsfs, orbax and tensorstore, and a fake bucket."""

import dataclasses
import json
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import bucket as fake
import jax
import numpy as np
import pytest
from etils.epath import backend
from tiny_models import write_model

import lm
import toy
from lm import locks, storage
from lm.cli.failures import explain
from lm.cli.main import _exit_status
from lm.data import Corpus, cache
from lm.errors import UserError
from lm.experiment.convert import export
from lm.saved.loading import open_stored
from lm.training import Checkpoints, processes
from lm.training.logs import RunLog
from lm.training.options import Options
from lm.training.recovery import CheckpointManager, Progress
from support import made_up_prose, run_lm, user_environment

ROOT = f"gs://{fake.NAME}"
TEXTS = {"corpus/a.txt": made_up_prose(200), "corpus/more/b.txt": made_up_prose(200, seed=1)}
TEXTS["test.txt"] = made_up_prose(20, seed=2)
TINY = {
    "tokenizer.kind": "bytes",
    "data.context": 16,
    "model.width": 16,
    "model.layers": 1,
    "optimizer.name": "sgd",
    "optimizer.warmup": 0.0,  # With a constant rate, raising the steps changes no earlier one.
    "optimizer.decay": "constant",
    "recovery.enabled": False,
    "train.batch_size": 4,
    "train.eval_batches": 1,
    "train.log_every": 1,
    "train.checkpoint_every": 2,
}


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """The fake, with this process and its children pointed at it."""
    with fake.serve() as served, pytest.MonkeyPatch.context() as patch:
        for name, value in served.environment(tmp_path_factory.mktemp("home")).items():
            patch.setenv(name, value)
        pytest.importorskip("gcsfs", reason="needs the gcs extra")
        import fsspec

        # Both read the environment on import, which another test may have done already.
        settings = {"token": "anon", "endpoint_url": f"http://{served.address}"}
        patch.setitem(fsspec.config.conf, "gcs", settings)
        backend.fsspec_backend._get_filesystem.cache_clear()
        for name, text in TEXTS.items():
            served[name] = text.encode()
        yield served
        assert served.unknown == []


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """A folder with the same texts."""
    root = tmp_path_factory.mktemp("local")
    for name, text in TEXTS.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture(scope="module", autouse=True)
def hurry():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(locks, "BEAT_SECONDS", 0.5)
        yield


def train(root, name, steps):
    settings = TINY | {"data.train": f"{root}/corpus", "train.steps": steps}
    lm.train(lm.load_config("text", settings), f"{root}/{name}")


def count(root, name):
    settings = {"tokenizer.kind": "bytes", "data.train": f"{root}/corpus"}
    lm.train(lm.load_config("text:ngram", settings), f"{root}/{name}")


def figures(root, name):
    model = lm.load(f"{root}/{name}")
    return dataclasses.asdict(lm.evaluate(model, model.corpus(f"{root}/test.txt")))


def losses(metrics):
    return [(row["step"], row["loss"]) for row in map(json.loads, metrics.splitlines())]


def checkpoints(bucket, name):
    return {rest.partition("/")[0] for rest in bucket.names(f"{name}/checkpoints/")}


@pytest.fixture(scope="module")
def runs(bucket, local):
    """`run`: in the bucket for 4 steps and then on to 8, and on disk for 8 at once."""
    train(ROOT, "run", 4)
    assert checkpoints(bucket, "run") == {"2", "4"}
    first = bucket["run/metrics.jsonl"]
    bucket["run/metrics.jsonl"] += b'{"step": 5, "loss": 0.0}\n'  # As if killed before a save.
    train(ROOT, "run", 8)
    assert bucket["run/metrics.jsonl"].startswith(first)  # Its timings too: they were not redone.
    train(local, "run", 8)


def test_a_resumed_run_logs_each_step_once_with_the_local_losses(bucket, local, runs):
    logged = losses(bucket["run/metrics.jsonl"])
    assert [step for step, _ in logged] == list(range(1, 9))
    assert logged == losses((local / "run/metrics.jsonl").read_bytes())
    assert len(bucket["run/provenance.jsonl"].splitlines()) == 2


def test_old_checkpoints_are_pruned_and_nothing_is_left_over(bucket, runs):
    assert checkpoints(bucket, "run") == {"2", "4", "6", "8"}  # It was once finished at 4.
    toy.fit(f"{ROOT}/frozen", steps=40, trainable="bias".__eq__, stop_at=3, keep=1)
    state = toy.fit(f"{ROOT}/frozen", steps=40, trainable="bias".__eq__, keep=1).state
    assert {name[:6] for name in checkpoints(bucket, "frozen")} == {"30", "40", "frozen"}
    assert toy.bits(Checkpoints(f"{ROOT}/frozen").params(40)) == toy.bits(state.params)
    assert len(bucket.names("run/tensorboard/")) == 1
    assert [n for n in bucket.names("run/") if n.endswith((".lock", ".partial"))] == []


def test_the_client_is_gcsfs_as_it_comes_even_beside_tensorflow(bucket, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    script = (
        "from lm import storage; from etils.epath.backend import fsspec_backend\n"
        f"assert storage.as_path('{ROOT}/test.txt').exists()\n"
        f"print(type(fsspec_backend.fs('{ROOT}')).__name__)"
    )
    environment = user_environment(EPATH_USE_TF=None)
    done = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        env=environment,
        cwd=tmp_path,
    )
    assert done.stdout.split() == [type(backend.fsspec_backend.fs(ROOT)).__name__], done.stderr
    assert done.stdout.split() == ["ExtendedGcsFileSystem"]


def copy_run(bucket, target):
    for name in bucket.names("run/"):
        bucket[f"{target}/{name}"] = bucket[f"run/{name}"]


def test_a_fresh_host_tokenizes_only_what_the_run_has_lost(
    bucket, local, runs, tmp_path, monkeypatch
):
    assert not (local / "run/tokens").exists()
    copy_run(bucket, "moved")
    encoded, encode = [], cache._encode
    monkeypatch.setattr(cache, "_encode", lambda *given: encoded.append(1) or encode(*given))
    shard = next(name for name in bucket.names() if re.match("moved/tokens/.*/tokens-", name))
    whole = bucket[shard]
    for host, (content, calls) in enumerate([(whole, 0), (whole[:-2], 1)]):
        monkeypatch.setenv("LM_CACHE_DIR", str(tmp_path / str(host)))
        bucket[shard] = content
        train(ROOT, "moved", 8)
        assert (len(encoded), bucket[shard]) == (calls, whole)


@pytest.mark.parametrize(
    ("part", "status"), [("manifest.json", 400), ("%2Fd%2F", 400), ("%2Fd%2F", 403)]
)
def test_a_checkpoint_that_the_bucket_will_not_give_is_not_set_aside(
    bucket, runs, monkeypatch, part, status
):
    copy_run(bucket, "withheld")
    answer = bucket.answer

    def withhold(method, target, headers, body):
        wanted = "checkpoints%2F8%2F" in target and part in target and "alt=media" in target
        # Of the arrays, only tensorstore's reads fail, so that they pass the check of the files.
        if wanted and (part == "manifest.json" or "gcsfs" not in headers.get("User-Agent", "")):
            return status, {}, {"error": {"code": status, "message": "An invalid answer"}}
        return answer(method, target, headers, body)

    monkeypatch.setattr(bucket, "answer", withhold)
    with pytest.raises(Exception, match=r"invalid answer|PERMISSION_DENIED") as caught:
        train(ROOT, "withheld", 8)
    assert explain(caught.value)[1] == (2 if status == 403 else 1)
    assert checkpoints(bucket, "withheld") == {"2", "4", "6", "8"}


def test_eval_gives_the_local_figures(local, runs):
    done = run_lm("eval", f"--model={ROOT}/run", f"--data={ROOT}/test.txt", "--json")
    found, expected = json.loads(done.stdout), figures(local, "run")
    assert found["tokens"] == expected["tokens"]
    assert found["nll"] == pytest.approx(expected["nll"], rel=1e-6)


def test_a_hugging_face_folder_is_written_and_read(bucket, tmp_path):
    export(write_model(tmp_path, "gpt2_untied"), f"{ROOT}/exported")
    there, here = open_stored(f"{ROOT}/exported"), open_stored(tmp_path)
    jax.tree.map(np.testing.assert_array_equal, there.params, here.params)


def test_a_damaged_checkpoint_is_set_aside_and_an_unfinished_one_removed(bucket, runs):
    copy_run(bucket, "hurt")
    newest = "hurt/checkpoints/8/"
    files = bucket.names(newest)
    largest = max(files, key=lambda name: len(bucket[newest + name]) * ("/d/" in name))
    bucket[newest + largest] = cut = bucket[newest + largest][:100]
    bucket["hurt/checkpoints/10.pending"] = bucket["hurt/checkpoints/10/arrays/part"] = b""

    train(ROOT, "hurt", 8)

    assert checkpoints(bucket, "hurt") == {"2", "4", "6", "8", "8.damaged"}
    assert bucket.names("hurt/checkpoints/8.damaged/") == files
    assert bucket[f"hurt/checkpoints/8.damaged/{largest}"] == cut
    assert json.loads(bucket["hurt/events.jsonl"]) == {"event": "damaged", "step": 8, "to": 6}
    assert losses(bucket["hurt/metrics.jsonl"]) == losses(bucket["run/metrics.jsonl"])
    before, after = (bucket[f"{run}/checkpoints/8/manifest.json"] for run in ("run", "hurt"))
    assert json.loads(after)["arrays"] == json.loads(before)["arrays"]


def test_an_ngram_run_gives_the_local_figures_and_notices_damage(bucket, local):
    bucket["ngram/"] = b""  # What the console's "Create folder" makes.
    count(ROOT, "ngram")
    count(local, "ngram")
    assert figures(ROOT, "ngram") == figures(local, "ngram")
    assert json.loads(bucket["ngram/metrics.jsonl"]) == json.loads(
        (local / "ngram/metrics.jsonl").read_bytes()
    )
    [arrays] = [name for name in bucket.names() if name.endswith(".npz")]
    bucket[arrays] = bucket[arrays][:-1]
    with pytest.raises(UserError, match="damaged"):
        lm.load(f"{ROOT}/ngram")


def test_a_folder_of_other_files_is_no_work_directory(bucket):
    before = bucket.names()
    with pytest.raises(UserError, match=r"unrelated files \(a.txt, more\)"):
        count(ROOT, "corpus")
    assert bucket.names() == before


def test_a_corpus_may_have_folder_markers(bucket):
    bucket["marked/"] = bucket["marked/empty/"] = b""
    bucket["marked/a.txt"] = b"one two\n"
    assert [chunk.text for chunk in Corpus(f"{ROOT}/marked").chunks()] == ["one two\n"]


def test_what_another_process_writes_is_seen_at_once(bucket):
    folder = storage.as_path(f"{ROOT}/shared")
    bucket["shared/a"] = b"short"
    assert [path.name for path in folder.iterdir()] == ["a"]
    bucket["shared/a"], bucket["shared/b"] = b"much longer", b""
    assert [path.name for path in folder.iterdir()] == ["a", "b"]
    assert (folder / "a").read_bytes() == b"much longer"


def test_a_file_is_replaced_whole_or_not_at_all(bucket):
    content = bytes(range(256)) * 50_000  # More than one chunk of an upload.
    with storage.atomic_writer(f"{ROOT}/atomic/file") as file:
        file.write(content)
    with pytest.raises(KeyboardInterrupt), storage.atomic_writer(f"{ROOT}/atomic/file") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert bucket.names("atomic/") == ["file"]
    assert bucket["atomic/file"] == content


def enter(workdir, inside=lambda: None):
    with processes.run_lock(workdir):
        inside()


def test_a_live_owner_keeps_a_second_run_out(bucket):
    with processes.run_lock(f"{ROOT}/live"), ThreadPoolExecutor(1) as other:
        list(storage.as_path(f"{ROOT}/live").iterdir())  # As a run does, before it locks.
        with pytest.raises(UserError, match="another run is using it"):
            other.submit(enter, f"{ROOT}/live").result()
        processes.confirm_lock(f"{ROOT}/live")
    assert bucket.names("live/") == []


def test_a_dead_owners_lease_is_taken_over(bucket):
    bucket["dead/.lock"] = b"somebody 1"
    with processes.run_lock(f"{ROOT}/dead"):
        assert not bucket["dead/.lock"].startswith(b"somebody")
    assert bucket.names("dead/") == []


def test_of_two_that_start_together_one_gets_in(bucket, monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 2.0)  # Each must write within half a beat.
    decided = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        both = [pool.submit(enter, f"{ROOT}/race", lambda: decided.wait(20)) for _ in range(2)]
        for future in both:
            future.add_done_callback(lambda _: decided.set())
    assert {type(future.exception()) for future in both} == {UserError, type(None)}


def test_an_owner_that_was_taken_for_dead_saves_no_more(bucket):
    workdir = f"{ROOT}/lost"
    with processes.run_lock(workdir):
        for _ in range(20):  # Again, in case a beat was on its way.
            bucket["lost/.lock"] = b"somebody 1"
            time.sleep(locks.BEAT_SECONDS / 10)
        manager = CheckpointManager(workdir, Options(), RunLog(workdir))
        with pytest.raises(UserError, match="Another run has taken over"):
            manager.save({"x": jax.numpy.ones(1)}, Progress(4), {})
    assert checkpoints(bucket, "lost") == set()
    assert bucket["lost/.lock"] == b"somebody 1"


def test_the_lease_outlasts_a_failed_request(bucket, monkeypatch):
    answer, failures = bucket.answer, [(400, {}, b"")]
    with processes.run_lock(f"{ROOT}/shaky"):
        seen, deadline = set(), time.monotonic() + 20

        def fail_once(method, *request):
            return failures.pop() if failures and method == "POST" else answer(method, *request)

        monkeypatch.setattr(bucket, "answer", fail_once)
        while len(seen) < 3 and time.monotonic() < deadline:
            seen.add(bucket["shaky/.lock"])
            time.sleep(0.02)
    assert len(seen) == 3 and not failures


@pytest.mark.parametrize(
    ("workdir", "message"),
    [
        ("gs://no-such-bucket/run", "Check that the bucket exists"),
        (f"gs://{fake.FORBIDDEN}/run", "Check that the bucket exists"),
        (f"{ROOT}/run[1]", "Choose a --workdir without"),
    ],
)
def test_an_unusable_work_directory_is_refused(bucket, workdir, message):
    before = bucket.names()
    with pytest.raises(UserError, match=message):
        enter(workdir)
    assert bucket.names() == before


def test_a_forbidden_bucket_is_one_message(bucket, capsys):
    assert _exit_status(["eval", f"--model=gs://{fake.FORBIDDEN}/run", "--data=any.txt"]) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert "refused access" in message and fake.FORBIDDEN in message


def test_each_clients_errors_are_told_apart(bucket):
    from gcsfs.retry import HttpError
    from google.api_core import exceptions as grpc  # From the look-up of a real bucket's kind.
    from google.auth import exceptions as auth

    passing = HttpError({"code": 503}), grpc.ServiceUnavailable(""), auth.TransportError()
    lasting = HttpError({"code": 401}), grpc.Unauthenticated(""), auth.RefreshError("expired")
    for errors, words, status in [(passing, "again", 1), (lasting, "credentials", 2)]:
        for error in errors:
            assert words in explain(error)[0] and explain(error)[1] == status, error
