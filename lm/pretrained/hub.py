"""A model on the Hugging Face Hub, read through the cache that other libraries share.

`huggingface_hub` downloads, retries and caches. What is added here is a third answer to whether a
model has a file: that nobody can say. Taking that for "no" would load another model in silence.
"""

import contextlib
import logging
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from lm.errors import UserError
from lm.hub import cause_of, explained, failures, status_of
from lm.pretrained.folder import ADAPTER_FILE, CONFIG_FILE, Folder
from lm.pretrained.vocabularies import TEMPLATE_FILE, TOKENIZER_FILE, TOKENIZER_SETTINGS_FILE
from lm.pretrained.weights import INDEX_FILE, WEIGHTS_FILE
from lm.storage import HUB

_BESIDE_A_TOKENIZER = ("special_tokens_map.json", "added_tokens.json", TEMPLATE_FILE)

_log = logging.getLogger(__name__)


class HubFolder(Folder):
    """`hf:ORG/NAME[@REVISION]`. All files are read from one commit."""

    def __init__(self, name: str):
        super().__init__(name)
        self._repository, _, revision = name.removeprefix(HUB).partition("@")
        self._revision, self._answers = revision or "main", True
        snapshot = self._first_file().parent
        self._revision = self.commit = snapshot.name
        # The client notes a 404 only if it names the commit, and a mirror's may not.
        self._absences = snapshot.parent.parent / ".lm_absent" / self.commit
        self._listing = self._cached_listing()
        self._passed_over = self._passed_over_by_a_whole_download()

    def has(self, file: str) -> bool:
        if file in self._passed_over:
            return self.surely_has(file)
        if (known := self._known(file)) is not None:
            return known
        try:
            hub.hf_hub_download(self._repository, file, revision=self.commit, dry_run=True)
        except failures() as error:
            if status_of(error) != 404:
                raise self._explained(error, file) from error
            self._note_absence(file)
            return False
        return True

    def surely_has(self, file: str) -> bool:
        if (known := self._known(file)) is not None or not self._answers:
            return bool(known)
        try:  # Once, as the model can load without waiting for the Hub to come back.
            hub.get_hf_file_metadata(hub.hf_hub_url(self._repository, file, revision=self.commit))
        except failures() as error:
            if status_of(error) == 404:
                self._note_absence(file)
            else:
                self._answers = False
                _log.info("The Hub does not answer. Using the cached files of %s.", self)
            return False
        return True

    def path(self, file: str) -> Path:
        try:
            return Path(
                hub.hf_hub_download(self._repository, self.inside(file), revision=self._revision)
            )
        except failures() as error:
            if status_of(error) is None and not isinstance(error, errors.HFValidationError):
                # When it is a proxy that refuses, the client does not try its cache.
                cached = hub.try_to_load_from_cache(self._repository, file, revision=self._revision)
                if isinstance(cached, str):
                    return Path(cached)
            raise self._explained(error, file) from error

    def _first_file(self) -> Path:
        """A model's config, or else an adapter's."""
        try:
            return self.path(CONFIG_FILE)
        except UserError as error:
            cached = hub.try_to_load_from_cache
            with contextlib.suppress(UserError, errors.HFValidationError):
                was_seen = cached(self._repository, ADAPTER_FILE, revision=self._revision)
                if isinstance(was_seen, str) or status_of(error.__cause__ or error) == 404:
                    return self.path(ADAPTER_FILE)
            raise

    def _known(self, file: str) -> bool | None:
        """Whether the commit has the file, if the cache can say."""
        cached = hub.try_to_load_from_cache(
            self._repository, self.inside(file), revision=self.commit
        )
        if cached is not None:
            return isinstance(cached, str)
        if self._listing is not None:
            return file in self._listing
        return False if (self._absences / file).is_file() else None

    def _note_absence(self, file: str) -> None:
        with contextlib.suppress(OSError):  # A shared cache may be read-only.
            (self._absences / file).parent.mkdir(parents=True, exist_ok=True)
            (self._absences / file).touch()

    def _cached_listing(self) -> set[str] | None:
        """All the commit's files, as recent releases of `hf download` record them."""
        if not hasattr(hub, "get_cached_repo_tree"):
            return None
        try:
            files = hub.get_cached_repo_tree(self._repository, revision=self.commit)
        except errors.CachedRepoTreeNotFoundError:
            return None
        return {file.path for file in files}

    def _passed_over_by_a_whole_download(self) -> set[str]:
        """Files that whatever filled the cache would have fetched, had they existed.

        A loader takes shards only if there is no single file, and a tokenizer's files together.
        One that noted any of those as absent would have noted all, so then nothing is inferred.
        """
        files = {WEIGHTS_FILE} if self._is_cached(INDEX_FILE) else set()
        if (
            any(map(self._is_cached, (WEIGHTS_FILE, INDEX_FILE)))
            and all(map(self._is_cached, (TOKENIZER_FILE, TOKENIZER_SETTINGS_FILE)))
            and False not in map(self._known, _BESIDE_A_TOKENIZER)
        ):
            files.update(_BESIDE_A_TOKENIZER)
        return files

    def _is_cached(self, file: str) -> bool:
        cached = hub.try_to_load_from_cache(self._repository, file, revision=self.commit)
        return isinstance(cached, str)

    def _explained(self, error: BaseException, file: str) -> UserError:
        if isinstance(cause_of(error), errors.RemoteEntryNotFoundError):
            return self.lacks(file)
        if isinstance(cause_of(error), errors.HFValidationError):
            return UserError(
                f"{self} is not a model's name. Write hf:ORG/NAME, as in hf:openai-community/gpt2."
            )
        partly = f"is only partly in the cache, which has no {file} and no note that there is none"
        state = partly if self.commit else "is not in the cache"
        return UserError(f"{self} {explained(error, self._repository, self._revision, state)}.")
