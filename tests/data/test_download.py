import functools
import gzip
import hashlib
import http.server
import json
import socket
import threading
import types
import zipfile

import pytest

from lm.data import download, fetch_data_set
from lm.data.download import DATA_SETS, DataFile, DataSet, data_path
from lm.errors import UserError
from support import data_file, made_up_prose, run_lm

TEXT = made_up_prose(200).encode()
FILES = tuple(DataFile(n, len(TEXT), hashlib.sha256(TEXT).hexdigest()) for n in ("a.txt", "b.gz"))


class Handler(http.server.SimpleHTTPRequestHandler):
    def copyfile(self, source, destination):
        self.server.requests.append(self.path)
        hangs_up = len(self.server.requests) <= self.server.hang_ups
        destination.write(source.read(100 if hangs_up else -1))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Stands in for every origin, and serves the data set `toy`."""
    root = tmp_path / "served"
    (root / "toy").mkdir(parents=True)
    for name in ("a.txt", "b"):
        (root / "toy" / name).write_bytes(TEXT)
    handler = functools.partial(Handler, directory=root)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        server.root, server.requests, server.hang_ups = root, [], 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(download, "_GITHUB", server.url)
        monkeypatch.setattr("pooch.core.time", types.SimpleNamespace(sleep=lambda seconds: None))
        monkeypatch.setitem(DATA_SETS, "toy", DataSet("toy", "", "", "", "toy", FILES))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LM_DATA_DIR", str(tmp_path / "data"))
    return tmp_path / "data/toy"


def test_fetches_only_what_is_missing(server, folder):
    with pytest.raises(UserError, match="`lm data get toy`"):
        data_path("toy/a.txt")
    fetch_data_set("toy")
    assert data_path("toy/a.txt") == str(folder / "a.txt")
    assert (
        (folder / "a.txt").read_bytes() == gzip.decompress((folder / "b.gz").read_bytes()) == TEXT
    )
    (folder / "a.txt").unlink()
    fetch_data_set("toy")
    assert server.requests == ["/toy/a.txt", "/toy/b", "/toy/a.txt"]


def test_an_origin_with_gzip_and_crlf(server, folder):
    (server.root / "toy/b.gz").write_bytes(gzip.compress(TEXT.replace(b"\n", b"\r\n")))
    DATA_SETS["toy"] = DataSet("toy", "", "", "", "toy", FILES[1:], gzipped=True, crlf=True)
    fetch_data_set("toy")
    assert server.requests == ["/toy/b.gz"]
    assert gzip.decompress((folder / "b.gz").read_bytes()) == TEXT


def test_an_origin_in_a_zip_file(server, folder):
    with zipfile.ZipFile(archive := server.root / "all.zip", "w") as zipped:
        zipped.writestr("toy/a.txt", TEXT.replace(b"\n", b"\r\n"))
    origin, size = f"{server.url}/all.zip/toy", archive.stat().st_size
    DATA_SETS["toy"] = DataSet("toy", "", "", "", origin, FILES, crlf=True, zip_size=size)
    with pytest.raises(UserError, match=r"all\.zip/toy/b does not match"):
        fetch_data_set("toy")
    assert [file.read_bytes() for file in folder.iterdir()] == [TEXT]


@pytest.mark.parametrize("fault", ["changed", "longer", "hang up", "gone"])
def test_a_bad_download_leaves_nothing(server, folder, fault):
    served = server.root / "toy/a.txt"
    served.write_bytes({"changed": TEXT.upper(), "longer": TEXT + b"x"}.get(fault, TEXT))
    server.hang_ups = 3 if fault == "hang up" else 0
    if fault == "gone":
        served.unlink()
    causes = {"gone": "Cannot fetch.*404", "hang up": "Cannot fetch.*100 bytes read"}
    with pytest.raises(UserError, match=causes.get(fault, "checksum")):
        fetch_data_set("toy")
    assert not list(folder.glob("*"))


def test_a_broken_connection_is_tried_again(server, folder):
    server.hang_ups = 2
    fetch_data_set("toy")
    assert server.requests == ["/toy/a.txt"] * 3 + ["/toy/b"]
    assert (folder / "a.txt").read_bytes() == TEXT


def test_a_refused_connection_is_named(server, folder):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=r"a\.txt: Connection refused\. Check"):
            fetch_data_set("toy", f"http://127.0.0.1:{closed.getsockname()[1]}")


def test_a_mirror_on_disk(server, folder):
    with pytest.raises(UserError, match=r"b\.gz: No such file"):
        fetch_data_set("toy", server.root.as_uri())
    (server.root / "toy/b.gz").write_bytes(gzip.compress(TEXT))
    fetch_data_set("toy", server.root.as_uri())
    assert gzip.decompress((folder / "b.gz").read_bytes()) == TEXT
    assert not server.requests


def test_an_edited_file_is_not_overwritten(server, folder):
    folder.mkdir(parents=True)
    (folder / "a.txt").write_text("my edits")
    with pytest.raises(UserError, match=r"a\.txt does not match.*Move it away"):
        fetch_data_set("toy")
    assert (folder / "a.txt").read_text() == "my edits"


def test_listing(folder):
    listed = json.loads(run_lm("data", "--json").stdout)["data_sets"]
    assert [entry["name"] for entry in listed] == list(DATA_SETS)
    assert not any(entry["fetched"] for entry in listed)
    shown = run_lm("data").stdout
    assert all(entry["credit"] in shown and entry["licence"] in shown for entry in listed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["get", "pbt"], "Did you mean ptb?"),
        (["get"], "Name a data set"),
        (["ptb"], "data get ptb"),
    ],
)
def test_mistakes(server, folder, arguments, message):
    assert message in run_lm("data", *arguments, f"--mirror={server.url}", status=2).stderr


@pytest.mark.data
def test_the_command_fetches_the_real_files_from_a_mirror(server, tmp_path):
    names = ["ptb", "tinyshakespeare"]
    for name in names:
        (server.root / name).symlink_to(data_file(name).resolve())
    arguments = ["data", "get", *names, "--json", f"--mirror={server.url}"]
    entries = json.loads(run_lm(*arguments, LM_DATA_DIR=tmp_path / "new").stdout)["data_sets"]
    assert [entry["fetched"] for entry in entries] == [True, True]
    assert (tmp_path / "new/ptb/test.txt").read_bytes() == data_file("ptb/test.txt").read_bytes()


@pytest.mark.data
@pytest.mark.parametrize("name", list(DATA_SETS))
def test_the_catalogue_matches_the_real_files(name):
    for file in DATA_SETS[name].files:
        data = data_file(f"{name}/{file.name}").read_bytes()
        data = gzip.decompress(data) if file.name.endswith(".gz") else data
        size, digest = len(data), hashlib.sha256(data).hexdigest()
        assert (size, digest) == (file.size, file.sha256) or digest == file.respelt
