"""What the Hugging Face Hub's models and data sets share: pinned commits, and its errors."""

import contextlib
import contextvars
from collections.abc import Iterator

_commits = contextvars.ContextVar[dict[str, str]]("commits")


@contextlib.contextmanager
def pinned(commits: dict[str, str]) -> Iterator[None]:
    """Within it, a name on the Hub opens at its commit in `commits`, or else adds it there."""
    token = _commits.set(commits)
    try:
        yield
    finally:
        _commits.reset(token)


def pinned_commits() -> dict[str, str]:
    """Those of `pinned`, to read and to add to."""
    return _commits.get({})


def failures() -> tuple[type[Exception], ...]:
    """What the client raises. The second is its HTTP library's, whichever that is."""
    from huggingface_hub import errors

    return OSError, errors.HTTPError, errors.HFValidationError


def cause_of(error: BaseException) -> BaseException:
    from huggingface_hub import errors

    wrapped = isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError)
    return (wrapped and error.__cause__) or error


def status_of(error: BaseException) -> int | None:
    return getattr(getattr(cause_of(error), "response", None), "status_code", None)


def explained(error: BaseException, page: str, revision: str, state: str) -> str:
    """The rest of a sentence that begins with the name: the cause of `error`, and its remedy.

    `page` is the repository's path on the Hub, and `state` says what the cache has of it.
    """
    from huggingface_hub import constants, errors

    status, error = status_of(error), cause_of(error)
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"is gated. Accept its terms at {constants.ENDPOINT}/{page}, and then {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"has no revision {revision}. Name a branch, a tag or a commit"
    if status in (401, 404):  # The Hub does not tell a missing repository from a private one.
        return f"was not found on the Hub. Check the name. If it is private, {log_in}"
    if status == 403:
        return f"is closed to you (HTTP 403). Check the name, and {log_in}"
    if isinstance(error, OSError) and not isinstance(error, ConnectionError) and error.errno:
        return f"cannot be stored ({error}). Set HF_HOME to a writable folder with room"
    cause = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else error
    return (
        f"{state}, and the Hub at {constants.ENDPOINT} is unreachable "
        f"({f'HTTP {status}' if status else cause}). Load it once with lm where the Hub answers, "
        "or give a folder"
    )
