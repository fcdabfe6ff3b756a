"""A model's files, on a disk, in a bucket or on the Hugging Face Hub, fetched as needed."""

import json
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from lm import storage
from lm.errors import UserError, require
from lm.storage import HUB

CONFIG_FILE, GENERATION_FILE = "config.json", "generation_config.json"

_log = logging.getLogger(__name__)


class Folder:
    """A local folder."""

    commit = ""  # Only the Hub has them.

    def __init__(self, name: str):
        self.name = name

    def __str__(self) -> str:
        return self.name

    def has(self, file: str) -> bool:
        return (storage.as_path(self.name) / file).exists()

    def path(self, file: str) -> Path:
        """Where to read a file that the folder `has`."""
        return Path(storage.as_path(self.name) / file)

    def text(self, file: str) -> str:
        try:
            return self.path(file).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise self.damaged(file, error) from error

    def json(self, file: str, kind: type = dict) -> Any:
        """What the file holds, which must be a `kind`. If it is absent, an empty one."""
        if not self.has(file):
            return kind()
        text = self.text(file)
        try:
            value = json.loads(text)
        except ValueError as error:
            raise self.damaged(file, error) from error
        if not isinstance(value, kind):
            raise self.damaged(file, f"it holds a {type(value).__name__}, not a {kind.__name__}")
        return value

    def damaged(self, file: str, cause: object) -> UserError:
        return UserError(f"{file} of {self} cannot be read ({cause}). Get a fresh copy of it.")


class _Bucket(Folder):
    def __init__(self, name: str):
        super().__init__(name)
        self._copies = tempfile.TemporaryDirectory(prefix="lm-model-")

    def path(self, file: str) -> Path:
        copy = Path(self._copies.name, file)
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            (storage.as_path(self.name) / file).copy(copy)
        return copy


class _Hub(Folder):
    """`hf:ORG/NAME[@REVISION]`, through the cache that other Hugging Face libraries share."""

    def __init__(self, name: str):
        super().__init__(name)
        self._repository, _, revision = name.removeprefix(HUB).partition("@")
        self._revision, self._offline = revision or "main", False
        if (config := self._download(CONFIG_FILE)) is not None:
            self._revision = self.commit = config.parent.name  # So all files are of one version.

    def has(self, file: str) -> bool:
        import huggingface_hub as hub

        cached = hub.try_to_load_from_cache(self._repository, file, revision=self._revision)
        if cached is not None or self._offline:  # Absences are cached too.
            return isinstance(cached, str)
        try:
            url = hub.hf_hub_url(self._repository, file, revision=self._revision)
            hub.get_hf_file_metadata(url)
        except hub.errors.HfHubHTTPError as error:
            if error.response.status_code == 404:
                return False
            raise self._explained(error) from error
        except Exception as error:  # The HTTP library's own, which differs between releases.
            _log.warning("Cannot reach the Hub (%s). Using the cached files of %s.", error, self)
            self._offline = True
            return False
        return True

    def path(self, file: str) -> Path:
        path = self._download(file)
        if path is None:
            raise UserError(f"{self} has no {file}. Tell its publisher.")
        return path

    def _download(self, file: str) -> Path | None:
        import huggingface_hub as hub

        try:
            return Path(hub.hf_hub_download(self._repository, file, revision=self._revision))
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:
            raise self._explained(error) from error

    def _explained(self, error: BaseException) -> UserError:
        import huggingface_hub as hub

        if isinstance(error, hub.errors.LocalEntryNotFoundError):
            error = error.__cause__ or error
        status = getattr(getattr(error, "response", None), "status_code", None)
        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        if isinstance(error, hub.errors.HFValidationError):
            problem = "is not a model's name. Write hf:ORG/NAME, as in hf:openai-community/gpt2"
        elif isinstance(error, hub.errors.GatedRepoError):
            page = f"{hub.constants.ENDPOINT}/{self._repository}"
            problem = f"is gated. Accept its terms at {page}, and then {log_in}"
        elif isinstance(error, hub.errors.RevisionNotFoundError):
            problem = f"has no revision {self._revision}. Name a branch, a tag or a commit"
        elif status in (401, 404):  # The Hub does not tell a missing model from a private one.
            problem = f"was not found on the Hub. Check the name. If it is private, {log_in}"
        elif status == 403:
            problem = f"is closed to you (HTTP 403). Check the name, and {log_in}"
        elif isinstance(error, OSError) and error.filename:
            problem = f"cannot be stored ({error}). Set HF_HOME to a writable folder with room"
        else:
            cause = "HF_HUB_OFFLINE is set" if hub.constants.HF_HUB_OFFLINE else error
            problem = (
                f"is not in the cache, and the Hub at {hub.constants.ENDPOINT} is unreachable "
                f"({f'HTTP {status}' if status else cause}). Check the connection, or give a folder"
            )
        return UserError(f"{self} {problem}.")


def open_folder(model: storage.PathLike) -> Folder:
    name = os.fspath(model)
    kind = _Hub if name.startswith(HUB) else _Bucket if storage.is_remote(name) else Folder
    folder = kind(name)
    require(
        folder.has(CONFIG_FILE),
        f"{name} has no {CONFIG_FILE}, so it is not a model in Hugging Face's layout. Give a whole "
        "model, not an adapter or a GGUF file.",
    )
    return folder
