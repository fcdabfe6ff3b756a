"""The data sets that `data_sets.toml` names: fetching them, and finding them afterwards."""

import dataclasses
import gzip
import hashlib
import importlib.resources
import io
import logging
import os
import re
import tempfile
import tomllib
import urllib.request
import zipfile
import zlib
from pathlib import Path
from typing import Any

from etils import epath

from lm.data.formats.compression import decompress
from lm.errors import UserError, require, require_choice
from lm.storage import as_path, write_bytes

_GITHUB = "https://raw.githubusercontent.com"
_RETRIES = 2
_TIMEOUT_SECONDS = 30

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class DataFile:
    """A file of a data set. If its name ends in `.gz`, it is kept gzipped."""

    name: str
    size: int  # Of the content, uncompressed, as is the hash: gzip's own bytes vary.
    sha256: str
    origin: str = ""  # Its folder, if that is not the data set's.
    respelt: str = ""  # The hash of a copy with the same records in other bytes, which will do too.


@dataclasses.dataclass(frozen=True)
class DataSet:
    name: str
    about: str
    credit: str
    licence: str  # "Not stated" does not mean that the data is free to pass on.
    origin: str  # A folder on GitHub, as owner/repository/commit/path.
    files: tuple[DataFile, ...]
    gzipped: bool = False  # Whether the origin's files are.
    crlf: bool = False  # Whether the origin has CRLF line ends where the release had LF.
    zip_size: int = 0  # If set, the origin is the address of a zip file, and a folder within that.

    def url(self, file: DataFile) -> str:
        name = file.name if self.gzipped else file.name.removesuffix(".gz")
        if self.zip_size:
            return f"{self.origin}/{name}"
        return f"{_GITHUB}/{file.origin or self.origin}/{name}"


def _read_data_sets() -> dict[str, DataSet]:
    text = importlib.resources.files("lm.data").joinpath("data_sets.toml").read_text("utf-8")
    return {
        name: DataSet(name, **entry | {"files": tuple(DataFile(**f) for f in entry["files"])})
        for name, entry in tomllib.loads(text).items()
    }


DATA_SETS = _read_data_sets()


def data_dir() -> epath.Path:
    """`$LM_DATA_DIR`, or else `~/.local/share/lm`."""
    return as_path(os.environ.get("LM_DATA_DIR") or "~/.local/share/lm")


def data_path(relative: str) -> str:
    """Where a recipe's file lies, given its place in the data folder, such as `ptb/test.txt`."""
    path = data_dir() / relative
    require(
        path.exists(),
        f"{path} is missing. Fetch it with `lm data get {relative.partition('/')[0]}`, or set "
        "LM_DATA_DIR to the folder that holds it.",
    )
    return str(path)


def is_fetched(data_set: DataSet) -> bool:
    """Whether all its files are there. Only `fetch_data_set` checks what they hold."""
    return all((data_dir() / data_set.name / file.name).exists() for file in data_set.files)


def fetch_data_set(name: str, mirror: str = "") -> epath.Path:
    """Downloads the files that are missing, checks them all, and returns their folder.

    Args:
      name: One of `DATA_SETS`.
      mirror: The address of a copy of a data folder, to use in place of the origin.
    """
    require_choice("data set", name, DATA_SETS)
    require(
        not mirror or mirror.startswith(("http://", "https://", "file://")),
        f"The mirror {mirror} is not an address. Begin it with https://, http:// or file://.",
    )
    data_set, folder = DATA_SETS[name], data_dir() / name
    for file in data_set.files:
        target = folder / file.name
        if target.exists():
            require(
                _is_intact(target, file),
                f"{target} does not match its checksum: it is damaged or was edited. Move it "
                "away, and run the command again.",
            )
            continue
        url = f"{mirror.rstrip('/')}/{name}/{file.name}" if mirror else data_set.url(file)
        content = _download(url, file, data_set.crlf, 0 if mirror else data_set.zip_size)
        gzipped = target.suffix == ".gz"
        write_bytes(target, gzip.compress(content, 6, mtime=0) if gzipped else content)
    return folder


def _download(url: str, file: DataFile, crlf: bool, zip_size: int) -> bytes:
    """The file's content, checked. pooch tries again after a bad connection or checksum."""
    import pooch  # Only here, as it is slow to import.

    def downloader(url: str, output: str, _: object) -> None:
        """Unpacks as it fetches, since the checksum is that of the content."""
        _log.info("Fetching %s", url)
        # Twice the size leaves room for CRLF, and the rest for the framing of an archive.
        received = _Buffer(zip_size or 2 * file.size + 1024)
        if zip_size:
            url, member = re.split(r"(?<=\.zip)/", url, maxsplit=1)
        if url.startswith("file://"):
            with urllib.request.urlopen(url) as copy:
                received.write(copy.read(received.limit + 1))
        else:
            pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS)(url, received, None)
        received.seek(0)
        content = _Buffer(file.size)
        for block in [_unzipped(received, member, file)] if zip_size else decompress(received, url):
            content.write(block.replace(b"\r", b"") if crlf else block)
        if hashlib.sha256(content.getvalue()).hexdigest() not in (file.sha256, file.respelt):
            raise ValueError("It has another checksum.")
        Path(output).write_bytes(content.getvalue())

    def silent(record: logging.LogRecord) -> bool:
        return False

    # pooch writes only to local disks, and the data folder may be a bucket.
    with tempfile.TemporaryDirectory() as scratch:
        registry, urls = {file.name: None}, {file.name: url}
        fetcher = pooch.Pooch(Path(scratch), "", registry, urls, retry_if_failed=_RETRIES)
        pooch.get_logger().addFilter(silent)  # It would name the scratch folder as the destination.
        try:
            return Path(fetcher.fetch(file.name, downloader=downloader)).read_bytes()
        except OSError as error:
            raise UserError(
                f"Cannot fetch {url}: {_reason(error)}. Check the connection and try again, or "
                "name a copy with --mirror."
            ) from error
        except ValueError as error:  # How `downloader`, `_Buffer` and `decompress` refuse a file.
            raise UserError(
                f"{url} does not match its checksum: it was cut off or has changed, and was not "
                "kept. Try again, or name another copy with --mirror."
            ) from error
        finally:
            pooch.get_logger().removeFilter(silent)


def _unzipped(archive: io.BytesIO, member: str, file: DataFile) -> bytes:
    try:
        with zipfile.ZipFile(archive) as zipped, zipped.open(member) as opened:
            return opened.read(2 * file.size)
    except (zipfile.BadZipFile, KeyError, zlib.error) as error:
        raise ValueError(error) from error


class _Buffer(io.BytesIO):
    """Holds at most `limit` bytes, so that an endless reply cannot fill the memory."""

    def __init__(self, limit: int):
        super().__init__()
        self.limit = limit

    def write(self, block: Any) -> int:
        if self.tell() + len(block) > self.limit:
            raise ValueError(f"There are more than {self.limit:,} bytes.")
        return super().write(block)


def _reason(error: BaseException) -> str:
    """The system's own words, such as "Connection refused", from under the layers of requests."""
    while not isinstance(words := getattr(error, "strerror", None), str) and error.__context__:
        error = error.__context__
    return words if isinstance(words, str) else str(error)


def _is_intact(path: epath.Path, file: DataFile) -> bool:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as stream:
            for block in decompress(stream, str(path)):
                digest.update(block)
    except UserError:
        return False
    return digest.hexdigest() in (file.sha256, file.respelt)
