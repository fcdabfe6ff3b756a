"""Keeps a second run out of a directory. The lock ends with its owner, however that dies."""

import contextlib
import threading
from collections.abc import Iterator

from etils import epath

from lm import locks, storage
from lm.errors import UserError, require
from lm.training import processes

LOCK_FILE = ".lock"

_held: set[tuple[str, int]] = set()


@contextlib.contextmanager
def run_lock(workdir: storage.PathLike) -> Iterator[None]:
    """Makes `workdir`, and has process 0 hold it. All enter together. It may be nested."""
    folder = storage.as_path(workdir)
    holder = str(folder), threading.get_ident()
    with contextlib.ExitStack() as stack:

        def acquire() -> None:
            if holder not in _held:
                with _explained(folder):
                    stack.enter_context(locks.hold(folder / LOCK_FILE))
                _held.add(holder)
                stack.callback(_held.remove, holder)

        require(
            # gcsfs would delete whatever matches the pattern.
            not (storage.is_remote(folder) and set("*?[#") & set(str(folder))),
            f"{folder} would be read as a pattern or a URL. Choose a --workdir without * ? [ #.",
        )
        processes.on_leader(acquire)
        yield


def confirm_lock(workdir: storage.PathLike) -> None:
    """Call it before a write. A run that stalled may have been taken for dead, and must stop."""
    folder = storage.as_path(workdir)
    require(
        not locks.is_lost(folder / LOCK_FILE),
        f"Another run has taken over {folder} while this one was silent, or {LOCK_FILE} was "
        "deleted. This one stops without saving. If no other is running, run the command again.",
    )


@contextlib.contextmanager
def _explained(folder: epath.Path) -> Iterator[None]:
    try:
        yield
    except locks.Busy:
        raise UserError(
            f"{folder} is locked: another run is using it. Wait for it or stop it, or choose "
            "another --workdir."
        ) from None
    except Exception as error:  # A bucket's refusal has no type of its own.
        missing = isinstance(error, FileNotFoundError)
        if storage.is_remote(folder) and (missing or storage.is_refusal(error)):
            raise UserError(
                f"Cannot write to the work directory {folder}. Check that the bucket exists, and "
                "that your credentials may read, create and delete its objects."
            ) from error
        if isinstance(error, OSError) and error.errno in storage.LASTING:
            raise UserError(
                f"Cannot write to the work directory {folder}: {error.strerror}. Choose one that "
                "is not read-only and has room, with --workdir."
            ) from error
        raise
