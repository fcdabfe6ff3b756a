"""`hf:ORG/NAME`: the real client against a hub on loopback, and real models on request."""

import hashlib
import itertools
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import safetensors.numpy
from check_pretrained import compare
from huggingface_hub import constants, hf_hub_download
from tiny_models import sentence_model, write_json, write_model

import lm
from lm.errors import UserError
from lm.pretrained import read_pretrained
from lm.saved import loading
from lm.saved.loading import open_stored
from support import call_lm, hub_model, made_up_prose, point_hub_client_at

COMMIT, NEWER = "0123456789" * 4, "abcde" * 8
REFUSALS = {"gated": (401, "GatedRepo"), "closed": (403, ""), "down": (503, "")}


class Hub(BaseHTTPRequestHandler):
    """Serves each folder of `server.root` as `org/FOLDER`, or `FOLDER@COMMIT` if there is one.

    `server.failing` maps a pattern of files to the statuses that it answers next. A `mirror`
    does not say why it refuses.
    """

    def do_HEAD(self):
        server = self.server
        server.requests.append(self.path)
        found = re.fullmatch("/org/([^/]+)/resolve/([^/]+)/(.+)", self.path)
        name, revision, file = found.groups() if found else ("", "main", "no such service")
        commit = server.head if revision == "main" else revision
        folder = server.root / f"{name}@{commit}"
        path = (folder if folder.exists() else server.root / name) / file
        failures = (left for key, left in server.failing.items() if re.fullmatch(key, file))
        status, error = 200, ""
        if failure := next(next(failures, iter(())), None):
            status = failure
        elif not (server.root / name).exists():
            status, error = REFUSALS.get(name, (401, "RepoNotFound"))
        elif commit not in (COMMIT, NEWER):
            status, error = 404, "RevisionNotFound"
        elif not path.exists():
            status, error = 404, "EntryNotFound"
        content = b"" if status != 200 else path.read_bytes()
        self.send_response(status)
        if status == 200 or not server.mirror:
            self.send_header("X-Error-Code", error)
            self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.server.downloads.append(self.path.rpartition("/")[2])
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root, server.downloads = tmp_path, []
    server.requests, server.failing, server.head, server.mirror = [], {}, COMMIT, False
    point_hub_client_at(server, tmp_path / "cache", monkeypatch)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def test_only_the_needed_files_are_fetched_and_then_the_cache_serves(hub, tmp_path):
    folder = write_model(tmp_path / "tiny", "gpt2_untied")
    for spare in ("pytorch_model.bin", "vocab.json", "merges.txt", "README.md"):
        (folder / spare).write_text("unread")
    network = read_pretrained("hf:org/tiny").network
    needed = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    assert sorted(hub.downloads) == needed
    assert read_pretrained(f"hf:org/tiny@{COMMIT}").network == network
    stop(hub)
    assert lm.load("hf:org/tiny").parameters == lm.load(folder).parameters


@pytest.fixture(params=[429, 503, "stopped", "offline"])
def go_down(request, hub, monkeypatch):
    def act():
        if request.param == "offline":
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        elif request.param == "stopped":
            stop(hub)
        else:
            hub.failing[".*"] = itertools.repeat(request.param)

    return act


def described(model):
    model = read_pretrained(model)
    return model.task, model.network, model.head, model.length, model.tokenizer.digest


def fetch(name, *files):
    """As another library would, leaving no note of the files that it did not find."""
    for file in ("config.json", "model.safetensors", "tokenizer.json", *files):
        hf_hub_download(f"org/{name}", file)


@pytest.mark.parametrize("mirror", [False, True])
def test_a_cached_model_loads_alike_while_the_hub_is_down(hub, tmp_path, go_down, mirror):
    hub.mirror = mirror
    sentence_model(tmp_path / "pooled", {"pooling_mode": "cls"})
    write_model(tmp_path / "bare", "bert")
    write_model(tmp_path / "causal", "gpt2")
    expected = {name: described(tmp_path / name) for name in ("pooled", "bare", "causal")}
    assert {name: described(f"hf:org/{name}") for name in expected} == expected
    go_down()
    assert {name: described(f"hf:org/{name}") for name in expected} == expected


@pytest.mark.parametrize(
    ("files", "unknown"),
    [((), "modules.json"), (("modules.json", "1_Pooling/config.json"), "config_sentence_trans")],
)
def test_a_file_that_cannot_be_asked_for_is_not_absent(hub, tmp_path, go_down, files, unknown):
    sentence_model(tmp_path / "pooled", {"pooling_mode": "cls"})
    fetch("pooled", "tokenizer_config.json", *files)
    go_down()
    with pytest.raises(UserError, match=f"only partly in the cache, which has no {unknown}"):
        read_pretrained("hf:org/pooled")


@pytest.mark.parametrize("file", ["generation_config.json", "chat_template.jinja"])
def test_a_download_that_was_cut_short_is_retried_and_never_passes_as_whole(hub, tmp_path, file):
    folder = write_model(tmp_path / "chat", "llama")
    write_json(folder / "generation_config.json", {"eos_token_id": [2, 4]})
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    hub.failing[file] = itertools.repeat(503)
    for _ in range(2):
        with pytest.raises(UserError, match=f"has no {file} .* unreachable .HTTP 503"):
            read_pretrained("hf:org/chat")
        fetch("chat")
    hub.failing[file] = iter([503, 429])
    assert described("hf:org/chat") == described(folder)


def test_a_language_model_that_another_library_cached_loads(hub, tmp_path, go_down):
    folder = write_model(tmp_path / "causal", "gpt2")
    write_json(folder / "generation_config.json", {"eos_token_id": [2, 4]})
    fetch("causal", "tokenizer_config.json", "generation_config.json")
    go_down()
    assert described("hf:org/causal") == described(folder)


@pytest.mark.parametrize("mirror", [False, True])
def test_a_commit_is_told_and_then_read_without_asking(hub, tmp_path, mirror):
    hub.mirror = mirror
    folder = write_model(tmp_path / "tiny", "gpt2")
    newer = write_model(tmp_path / f"tiny@{NEWER}", "llama")
    assert (read_pretrained(folder).commit, read_pretrained("hf:org/tiny").commit) == ("", COMMIT)
    hub.head = NEWER
    assert read_pretrained("hf:org/tiny").commit == NEWER
    assert described("hf:org/tiny") == described(newer)
    hub.requests.clear()
    assert described(f"hf:org/tiny@{COMMIT}") == described(folder)
    assert not hub.requests
    shutil.rmtree(tmp_path / "cache")
    assert described(f"hf:org/tiny@{COMMIT}") == described(folder)


def test_a_run_goes_on_with_the_commit_that_it_began_with(hub, tmp_path):
    write_model(tmp_path / "tiny", "gpt2")
    write_model(tmp_path / f"tiny@{NEWER}", "llama")
    (tmp_path / "book.txt").write_text(made_up_prose(100))
    run = tmp_path / "run"

    def train():
        keys = {"init": "hf:org/tiny", "data.train": str(tmp_path / "book.txt"), "train.steps": 1}
        keys |= {"data.context": 8, "train.batch_size": 4, "train.eval_batches": 1}
        lm.train(lm.load_config("text", keys | {"optimizer.name": "sgd"}, run), run)
        return json.loads((run / "config.json").read_text())["commits"], open_stored(run).digest

    first = train()
    assert first[0] == {"hf:org/tiny": COMMIT}
    shutil.rmtree(run / "checkpoints")  # As if it had been killed before the first.
    hub.head = NEWER
    read_pretrained("hf:org/tiny")
    assert train() == first


def test_a_sweep_gives_all_its_runs_one_commit(hub, tmp_path):
    write_model(tmp_path / "tiny", "gpt2")
    write_model(tmp_path / f"tiny@{NEWER}", "llama")
    (tmp_path / "book.txt").write_text(made_up_prose(100))
    keys = {"init": "hf:org/tiny", "data.train": str(tmp_path / "book.txt"), "train.steps": 1}
    keys |= {"data.context": 8, "train.batch_size": 4, "train.eval_batches": 1}
    for seeds in (1, 2):
        lm.sweep("text", tmp_path / "sweep", {"optimizer.name": ["sgd"]}, seeds, overrides=keys)
        hub.head = NEWER
        loading._open_imported_once.cache_clear()  # As in another process.
    records = [json.loads(file.read_text()) for file in tmp_path.glob("sweep/runs/*/*/config.json")]
    assert [record["commits"] for record in records] == [{"hf:org/tiny": COMMIT}] * 2


def test_an_index_is_searched_with_the_commit_that_built_it(hub, tmp_path):
    sentence_model(tmp_path / "tiny", {"pooling_mode": "mean"})
    sentence_model(tmp_path / f"tiny@{NEWER}", {"pooling_mode": "max"})
    (tmp_path / "corpus.txt").write_text("a b\nc d\n")
    search = "search", f"--index={tmp_path / 'index'}", "--query=c d", "--json"
    first = call_lm(*search, "--model=hf:org/tiny", f"--corpus={tmp_path / 'corpus.txt'}").stdout
    about = json.loads((tmp_path / "index/index.json").read_text())
    assert (about["model"], about["model_commit"]) == ("hf:org/tiny", COMMIT)
    hub.head = NEWER
    shutil.rmtree(tmp_path / "cache")
    assert call_lm(*search).stdout == call_lm(*search, "--model=hf:org/tiny").stdout == first
    assert "another model" in call_lm(*search, f"--model=hf:org/tiny@{NEWER}", status=2).stderr


def test_a_folder_of_the_cache_is_a_model_too(hub, tmp_path):
    folder = write_model(tmp_path / "tiny", "gpt2")
    read_pretrained("hf:org/tiny")
    [snapshot] = tmp_path.glob(f"cache/*/snapshots/{COMMIT}")
    assert described(snapshot) == described(folder)


def test_an_error_of_ours_is_not_blamed_on_the_hub(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda: None)
    with pytest.raises(TypeError):
        read_pretrained("hf:org/tiny")


def test_weights_that_will_not_be_used_are_not_fetched(hub, tmp_path):
    write_model(tmp_path / "odd", "gpt2", scale_attn_by_inverse_layer_idx=True)
    folder = write_model(tmp_path / "pickled", "gpt2")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    for name, said in (("odd", "does not implement"), ("pickled", "stored only as a pickle")):
        with pytest.raises(UserError, match=said):
            lm.load(f"hf:org/{name}")
    assert not {"model.safetensors", "pytorch_model.bin"} & set(hub.downloads)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("org/absent", "was not found"),
        ("org/gated", "is gated"),
        ("org/closed", "is closed to you"),
        ("org/down", "is unreachable (HTTP 503)"),
        ("org/empty", "has no config.json"),
        ("org/empty@v2", "has no revision v2"),
        ("org/a/b", "is not a model's name"),
        ("", "is not a model's name"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(hub, tmp_path, name, said):
    (tmp_path / "empty").mkdir()
    assert said in call_lm("generate", f"--model=hf:{name}", "--prompt=a", status=2).stderr


@pytest.mark.parametrize("offline", [False, True])
def test_a_hub_that_cannot_be_reached_says_so(hub, monkeypatch, offline):
    stop(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    with pytest.raises(UserError, match="is unreachable" + ".*HF_HUB_OFFLINE" * offline):
        lm.load("hf:org/tiny")


@pytest.mark.hub
@pytest.mark.peer
def test_distilgpt2_agrees_with_transformers():
    pytest.importorskip("transformers")
    name = "distilbert/distilgpt2"
    [row] = compare(hub_model(name), original=name)
    assert row["passed"], row


@pytest.mark.parametrize("mirror", [False, True])
def test_an_adapter_fetches_its_base_and_cannot_name_a_local_one(hub, tmp_path, mirror):
    base, hub.mirror = write_model(tmp_path / "tiny", "gpt2"), mirror
    saved = {"base_model.model.transformer.ln_f.bias": np.ones(8, np.float32)}
    for name, named in {"tuned": "org/tiny", "prying": str(base)}.items():
        write_json(tmp_path / name / "adapter_config.json", {"base_model_name_or_path": named})
        safetensors.numpy.save_file(saved, tmp_path / name / "adapter_model.safetensors")
    with pytest.raises(UserError, match="neither a folder that it can use"):
        read_pretrained("hf:org/prying")
    for _ in range(2):  # And then from the cache.
        assert np.all(read_pretrained("hf:org/tuned").read_params()["final_norm"]["bias"][:] == 1)
        hub.failing[".*"] = itertools.repeat(503)
