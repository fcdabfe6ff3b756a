"""`hf:ORG/NAME` as data: the real client against a hub on loopback."""

import collections
import gzip
import hashlib
import json
import re
import shutil
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from lm.data import read_inputs
from lm.data.formats.hub import HubSplit
from lm.errors import UserError
from support import call_lm, made_up_prose, point_hub_client_at, train_flags

COMMIT, NEWER = "0123456789" * 4, "abcde" * 8
CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: "en/a*"}
  - {split: test, path: ["en/z.jsonl", "en/b.jsonl"]}
- config_name: de
  data_files: "de/**/*.jsonl"
- config_name: fr
  data_dir: fr
---
"""
LAYOUTS = {
    "card": "README.md en/a1 en/a2 en/b en/z de/x/1 de/y/z/2 fr/train fr/dev",
    "shards": "data/train-00000-of-00002 data/train-00001-of-00002 data/odd-00000-of-00001",
    "folders": "train/1 train/2 my_test/train-like dev/1 notes",
    "files": "x_train training2 valid test.1 contest .hidden/train",
    "plain": "one sub/two",
}
SPLITS = {
    "card": "en/a1 en/a2",
    "card@test": "en/z en/b",
    "card:de": "de/x/1 de/y/z/2",
    "card:fr@validation": "fr/dev",
    "shards": "data/train-00000-of-00002 data/train-00001-of-00002",
    "shards@odd": "data/odd-00000-of-00001",
    "folders@train": "train/1 train/2",
    "folders@test": "my_test/train-like",
    "files": "training2 x_train",
    "files@test": "test.1",
    "plain": "one sub/two",
}


class Hub(BaseHTTPRequestHandler):
    """Serves `server.root / COMMIT / NAME` as the data set `org/NAME`."""

    def do_HEAD(self):
        server, path = self.server, urllib.parse.unquote(self.path.partition("?")[0])
        pattern = r"(?:/api)?/datasets/org/(\w+)(?:/(revision|tree|resolve)/(\w+)/?(.*))?"
        name, call, revision, file = re.fullmatch(pattern, path).groups()
        commit = server.head if revision in ("main", None) else revision
        folder, status, error, content = server.root / commit / name, 200, "", b""
        if not (server.root / COMMIT / name).exists():
            status, error = 401, "GatedRepo" if name == "gated" else "RepoNotFound"
        elif not folder.exists():
            status, error = 404, "RevisionNotFound"
        elif call == "resolve":
            content = (folder / file).read_bytes()
        elif call == "tree":
            files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
            entries = [{"path": name, "size": p.stat().st_size} for name, p in files.items()]
            content = json.dumps([each | {"type": "file", "oid": "0"} for each in entries]).encode()
        else:
            content = json.dumps({"id": f"org/{name}", "sha": commit}).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        if "/resolve/" in self.path:
            self.server.downloads.append(self.path.rpartition("/")[2])
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root, server.head, server.downloads = tmp_path / "hub", COMMIT, []
    address = point_hub_client_at(server, tmp_path / "cache", monkeypatch)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
    monkeypatch.setenv("LM_CACHE_DIR", str(tmp_path / "lm"))
    for name, files in LAYOUTS.items():
        for file in files.split():
            is_card = file == "README.md"
            content = CARD if is_card else json.dumps({"text": file}) + "\n"
            put(server, f"{name}/{file}" + ".jsonl" * (not is_card), content.encode())
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def put(hub, path, content, commit=COMMIT):
    (hub.root / commit / path).parent.mkdir(parents=True, exist_ok=True)
    (hub.root / commit / path).write_bytes(content)


def put_shards(hub, commit, count=12):
    for shard in range(count):
        lines = made_up_prose(30, f"{commit}{shard}").splitlines()
        content = "".join(json.dumps({"text": line}) + "\n" for line in lines).encode()
        name = f"web/data/train-{shard:05}-of-{count:05}.jsonl.gz"
        put(hub, name, gzip.compress(content), commit)


def test_a_name_gives_its_split_and_fetches_no_other_file(hub):
    for name, files in SPLITS.items():
        hub.downloads.clear()
        assert list(read_inputs(f"hf:org/{name}")) == files.split(), name
        assert set(hub.downloads) <= {
            "README.md",
            *(f.split("/")[-1] + ".jsonl" for f in files.split()),
        }


@pytest.mark.peer
def test_the_splits_are_those_of_the_datasets_library(hub):
    datasets = pytest.importorskip("datasets")
    for name, files in SPLITS.items():
        folder, subset, split = re.fullmatch(r"(\w+):?(\w*)@?(\w*)", name).groups()
        builder = datasets.load_dataset_builder(
            str(hub.root / COMMIT / folder), subset or None, cache_dir=str(hub.root / "datasets")
        )
        theirs = builder.config.data_files[split or "train"]
        names = {file.split(f"/{folder}/")[-1].removesuffix(".jsonl") for file in theirs}
        assert names == set(files.split())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hf:nothing", r"Write hf:ORG/NAME\[:SUBSET\]"),
        ("hf:org/missing", "not found on the Hub"),
        ("hf:org/gated", "is gated.*/datasets/org/gated"),
        ("hf:org/card:xx", "no subset xx.*en, de, fr"),
        ("hf:org/card@dev", "no split dev.*train, test"),
        ("hf:org/card@train@old", "no revision old"),
        ("hf:org/script", "made by a script"),
    ],
)
def test_a_wrong_name_is_explained(hub, name, message):
    put(hub, "script/script.py", b"raise SystemExit")
    with pytest.raises(UserError, match=message):
        list(read_inputs(name))


def test_the_cache_serves_offline_and_a_full_disk_is_foreseen(hub, monkeypatch):
    texts = list(read_inputs("hf:org/card"))
    usage = collections.namedtuple("usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(5))
    with pytest.raises(UserError, match="Name a smaller subset"):
        HubSplit.named("hf:org/card@test").fetch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(read_inputs("hf:org/card")) == texts
    with pytest.raises(UserError, match=r"not in the cache.*HF_HUB_OFFLINE"):
        list(read_inputs("hf:org/plain"))


def test_a_run_fetches_what_its_steps_need_and_keeps_its_commit_and_shards(hub, tmp_path):
    put_shards(hub, COMMIT)
    call_lm("train", *train_flags(tmp_path / "run", "hf:org/web", train__steps=6))
    fetched = sorted(hub.downloads)
    assert fetched == [f"train-{shard:05}-of-00012.jsonl.gz" for shard in range(len(fetched))]
    assert 1 < len(fetched) < 5
    put_shards(hub, NEWER)
    hub.head = NEWER
    call_lm("train", *train_flags(tmp_path / "run", "hf:org/web", train__steps=20))
    assert sorted(hub.downloads) == fetched
    assert COMMIT in json.loads((tmp_path / "run/config.json").read_text())["commits"].values()
    assert list(read_inputs("hf:org/web")) != list(read_inputs(f"hf:org/web@train@{COMMIT}"))


def test_an_index_finds_its_corpus_on_the_hub_again(hub, tmp_path):
    index = f"--index={tmp_path}/index"
    call_lm("search", "--model=bm25", "--corpus=hf:org/plain", index)
    put(hub, "plain/one.jsonl", b'{"text": "three"}\n', NEWER)
    hub.head = NEWER
    done = call_lm("search", index, "--query=three", "--json")
    assert json.loads(done.stdout)["hits"][0]["text"] == "three"
