"""Paths that may be remote, and files that are written whole or not at all."""

import contextlib
import errno
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from etils import epath

from lm.errors import UserError, import_extra, require

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"
HUB = "hf:"  # Begins the name of a model on the Hugging Face Hub.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# What a file system will answer again until a person acts. Other errors, such as EIO, may pass.
LASTING = (
    *NO_ROOM,
    *(errno.EACCES, errno.EPERM, errno.EROFS),
    *(errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR, errno.EISDIR),
    *(errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL, errno.ENXIO),
)
_BUCKET_CLIENTS = ("gcsfs.", "google.api_core.", "google.auth.", "aiohttp.", "requests.")


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def as_path(path: PathLike) -> epath.Path:
    """An absolute local path, or a remote one such as `gs://bucket/run`."""
    if not is_remote(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    if os.fspath(path).startswith("gs://"):
        import_extra("gcsfs", "gcs")
        import fsspec.config

        # gcsfs would keep each listing for ever, and so miss what other processes write, and
        # what orbax writes through tensorstore.
        fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
        # Where TensorFlow happens to be installed, epath would use its client in place of gcsfs.
        os.environ.setdefault("EPATH_USE_TF", "0")
    return epath.Path(path)


def size_of(path: epath.Path) -> int | None:
    """In bytes, or None if there is no such file. It raises if storage cannot tell."""
    try:
        return path.stat().length if is_remote(path) else os.stat(path).st_size
    except (FileNotFoundError, NotADirectoryError):
        return None


def exists(path: epath.Path) -> bool:
    """For where absence is acted on. `path.exists()` also says no when a disk fails to answer."""
    return path.exists() if is_remote(path) else size_of(path) is not None


def is_file(path: PathLike) -> bool:
    """Anything but a folder, so a pipe too."""
    return as_path(path).exists() and not as_path(path).is_dir()


def cache_dir() -> Path:
    """`$LM_CACHE_DIR`, or else `~/.cache/lm`. All that it holds can be made again."""
    name = os.environ.get("LM_CACHE_DIR") or "~/.cache/lm"
    require(not is_remote(name), f"LM_CACHE_DIR is {name}. Set it to a local folder.")
    return Path(as_path(name))


def children(folder: epath.Path) -> list[epath.Path]:
    """`iterdir`, but a bucket's marker for a folder, which is listed as its child, is left out."""
    listed = dict.fromkeys(folder.iterdir())
    return [c for c in listed if not is_remote(c) or c.name != folder.name or c.exists()]


def files_under(folder: epath.Path) -> Iterator[epath.Path]:
    """At any depth. epath's own `walk` drops the `gs://` from the paths that it gives."""
    for child in children(folder):
        yield from files_under(child) if child.is_dir() else [child]


def new_folder(path: PathLike, flag: str = "--output") -> epath.Path:
    """`as_path`, for a folder to fill. It may exist, but must be empty."""
    folder = as_path(path)
    if folder.exists() and (not folder.is_dir() or children(folder)):
        raise UserError(f"{path} exists and is not an empty directory. Choose a new {flag}.")
    return folder


def is_refusal(error: BaseException) -> bool:
    """Whether this is how a bucket's clients say that credentials are missing or do not suffice."""
    if isinstance(error, OSError):
        return str(error).startswith("Forbidden: ")
    if "PERMISSION_DENIED" in str(error) and "gs://" in str(error):  # tensorstore has only text.
        return True
    if _is_from_bucket(error) and type(error).__name__ == "RefreshError":
        return not getattr(error, "retryable", False)
    return _is_from_bucket(error) and getattr(error, "code", None) in (401, 403)


def is_outage(error: BaseException) -> bool:
    """Whether a disk, a network or a bucket failed in a way that may pass."""
    if _is_from_bucket(error):
        code = getattr(error, "code", None)
        return not isinstance(code, int) or code in (408, 429) or code >= 500
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    return isinstance(error, OSError) and error.errno not in (None, *LASTING)


def _is_from_bucket(error: BaseException) -> bool:
    return type(error).__module__.startswith(_BUCKET_CLIENTS)


@contextlib.contextmanager
def atomic_writer(path: PathLike) -> Iterator[IO[bytes]]:
    """A binary file that replaces `path` only once the block has ended without an error."""
    target = as_path(path)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
            if not is_remote(target):
                file.flush()
                os.fsync(file.fileno())
        partial.replace(target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink(missing_ok=True)


def write_bytes(path: PathLike, content: bytes) -> None:
    with atomic_writer(path) as file:
        file.write(content)


def write_json(path: PathLike, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2) + "\n").encode())


def read_rows(path: PathLike) -> list[dict[str, Any]]:
    """The rows of a JSON Lines log, less any line that a kill or a full disk cut short."""
    file, rows = as_path(path), []
    for line in file.read_bytes().splitlines() if exists(file) else []:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict)]


def read_versioned(path: PathLike, newest: int) -> dict[str, Any]:
    """Reads a JSON object whose `format` is a version number no higher than `newest`."""
    try:
        content = as_path(path).read_bytes()
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Restore it from a copy.") from None
    try:
        value = json.loads(content)
        version = int(value["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    if version > newest:
        raise UserError(
            f"{path} has format {version}, which is newer than this release of lm reads "
            f"(format {newest}). Upgrade lm."
        )
    return dict(value)
