"""`hf:ORG/NAME`: the real client against a hub on loopback, and real models on request."""

import hashlib
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from check_pretrained import compare
from huggingface_hub import constants
from tiny_models import write_model

import lm
from lm.errors import UserError
from lm.pretrained import read_pretrained
from support import call_lm, hub_model

COMMIT = "0123456789" * 4
REFUSALS = {"gated": (401, "GatedRepo"), "closed": (403, ""), "down": (503, "")}


class Hub(BaseHTTPRequestHandler):
    """Serves each folder of `server.root` as `org/FOLDER`."""

    def do_HEAD(self):
        name, revision, file = re.fullmatch("/org/([^/]+)/resolve/([^/]+)/(.+)", self.path).groups()
        path = self.server.root / name / file
        status, error = 200, ""
        if not (self.server.root / name).exists():
            status, error = REFUSALS.get(name, (401, "RepoNotFound"))
        elif revision not in ("main", COMMIT):
            status, error = 404, "RevisionNotFound"
        elif not path.exists():
            status, error = 404, "EntryNotFound"
        content = b"" if status != 200 else path.read_bytes()
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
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
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The client waits between its tries.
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
