"""A data set on the Hugging Face Hub: which of its files make a split, and fetching those.

The rules are those of the Hub's own viewer: the `configs` of the data set's card or, if it has
none, the names of its files and folders.
"""

import collections
import contextlib
import dataclasses
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from lm import hub, storage
from lm.data.formats.compression import plain_name
from lm.errors import UserError, require, warn_once

_LISTING_FORMAT = 1  # Of a cache, which is simply made again.

_NAME = re.compile(r"hf:([^/:@]+/[^/:@]+)(?::([^@]+))?(?:@([^@]*)(?:@(.+))?)?")
_SUFFIXES = (".parquet", ".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".xlsx", ".txt", ".zip")
_NOT_DATA = re.compile(r"(^|/)(\.|__|(config|dataset_infos?|dataset_dict)\.json$|dummy_data\.zip$)")
_SHARD = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_DOWNLOADS_AT_ONCE = 8

_log = logging.getLogger(__name__)


def is_on_hub(source: object) -> bool:
    return isinstance(source, str) and source.startswith(storage.HUB)


@dataclasses.dataclass(frozen=True)
class HubSplit:
    """The files of `hf:ORG/NAME[:SUBSET][@SPLIT[@REVISION]]`, at one commit."""

    name: str
    repository: str
    commit: str
    shards: dict[str, int]  # The size of each file, in order.

    @classmethod
    def named(cls, name: str) -> "HubSplit":
        if not (parts := _NAME.fullmatch(name)):
            raise UserError(f"{name} is not a data set's name. Write hf:ORG/NAME[:SUBSET][@SPLIT].")
        repository, subset, split, revision = (part or "" for part in parts.groups())
        key, commits = f"data set {repository}@{revision or 'main'}", hub.pinned_commits()
        with _errors_of(name, repository, revision):
            listing = _listing(repository, commits.get(key) or revision or "main")
        commits[key], sizes = listing["commit"], listing["files"]
        files = _one_format(_split_files(name, subset, split, listing["configs"], sizes))
        require(
            files,
            f"{name} has no files of text or records. If it is made by a script, the Hub may have "
            f"a Parquet copy: hf:{repository}:SUBSET@SPLIT@refs/convert/parquet.",
        )
        return cls(name, repository, listing["commit"], {file: sizes[file] for file in files})

    def fetch(self, count: int | None = None) -> list[Path]:
        """The first `count` files, or all, in the cache that other libraries share."""
        from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

        place: dict[str, Any] = {"repo_type": "dataset", "revision": self.commit}
        files = list(self.shards)[:count]
        paths = {file: try_to_load_from_cache(self.repository, file, **place) for file in files}
        missing = [file for file in files if not isinstance(paths[file], str)]
        if missing:
            size, cache = sum(map(self.shards.__getitem__, missing)), Path(constants.HF_HUB_CACHE)
            free = shutil.disk_usage(next(p for p in (cache, *cache.parents) if p.exists())).free
            require(
                size < free,
                f"{self.name} needs {size / 1e9:,.1f} GB, and {cache} has {free / 1e9:,.1f} GB "
                "free. Name a smaller subset or set HF_HOME. A run on plain text fetches only what "
                "its train.steps need.",
            )
            _log.info(
                "Fetching %d of the %d files of %s (%.1f MB).",
                *(len(missing), len(self.shards), self.name, size / 1e6),
            )
        with _errors_of(self.name, self.repository, self.commit):
            pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
            try:
                found = pool.map(lambda f: hf_hub_download(self.repository, f, **place), missing)
                paths.update(zip(missing, found, strict=True))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
        return [Path(str(paths[file])) for file in files]

    def fetch_text(self, wanted: float, text_bytes: Callable[[Path], int]) -> list[Path]:
        """The first files, with about `wanted` bytes of text, going by what the first holds."""
        sizes = list(self.shards.values())
        if len(sizes) == 1:
            return self.fetch()
        rate, count, total = text_bytes(self.fetch(1)[0]) / max(sizes[0], 1), 0, 0.0
        while count < len(sizes) and total < wanted:
            count, total = count + 1, total + rate * sizes[count]
        return self.fetch(count)


def _listing(repository: str, revision: str) -> dict[str, Any]:
    """The `commit`, the sizes of its `files` and its card's `configs`. The cache keeps them."""
    from huggingface_hub import HfApi, RepoFile, hf_hub_download, metadata_load

    def kept(name: str) -> Path:
        folder = storage.cache_dir() / "hub" / repository.replace("/", "--")
        return folder / f"{name.replace('/', '--')}.json"

    api, commit = HfApi(), revision
    if not re.fullmatch("[0-9a-f]{40}", revision):
        try:
            commit = str(api.dataset_info(repository, revision=revision).sha)
        except hub.failures() as error:
            if hub.status_of(error) in (401, 403, 404) or not kept(revision).exists():
                raise
            warn_once(f"The Hub does not answer. Using the cached files of {repository}.")
            return storage.read_versioned(kept(revision), _LISTING_FORMAT)
    try:
        listing = storage.read_versioned(kept(commit), _LISTING_FORMAT)
    except UserError:
        place: dict[str, Any] = {"repo_type": "dataset", "revision": commit}
        tree = api.list_repo_tree(repository, recursive=True, **place)
        files = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        has_card = "README.md" in files
        card = has_card and metadata_load(hf_hub_download(repository, "README.md", **place))
        configs = (card or {}).get("configs") or []
        listing = {"format": _LISTING_FORMAT, "commit": commit, "files": files, "configs": configs}
    with contextlib.suppress(OSError):  # The cache may be read-only.
        for name in {commit, revision}:
            storage.write_json(kept(name), listing)
    return listing


def _split_files(
    name: str, subset: str, split: str, configs: list[dict[str, Any]], sizes: dict[str, int]
) -> list[str]:
    files = sorted(file for file in sizes if _suffix(file) and not _NOT_DATA.search(file))
    subsets = {config["config_name"]: config for config in configs}
    if not subsets:  # As in the Hub's Parquet copies, a folder is a subset.
        folders = {file.partition("/")[0] for file in files if "/" in file}
        subsets = {folder: {"data_dir": folder} for folder in sorted(folders)} | {"default": {}}
    usual = [key for key, config in subsets.items() if config.get("default") or key == "default"]
    chosen = subset or next(iter(usual or (subsets if len(subsets) == 1 else [])), "")
    require(
        chosen in subsets,
        f"{name} has {f'no subset {subset}' if subset else 'several subsets'}. Write "
        f"hf:ORG/NAME:SUBSET, with one of {_some(list(subsets))}.",
    )
    splits = _splits(subsets[chosen], files)
    wanted = split or ("train" if len(splits) != 1 else next(iter(splits)))
    require(
        wanted in splits,
        f"{name} has no split {wanted}. Write @SPLIT after it, with one of {_some(list(splits))}.",
    )
    return splits[wanted]


def _splits(config: dict[str, Any], files: Sequence[str]) -> dict[str, list[str]]:
    from fsspec.utils import glob_translate

    folder = PurePosixPath(config.get("data_dir") or "")

    def matching(patterns: str | list[str]) -> list[str]:
        listed = [patterns] if isinstance(patterns, str) else patterns
        regexes = (re.compile(glob_translate(str(folder / pattern))) for pattern in listed)
        return list(dict.fromkeys(f for regex in regexes for f in files if regex.match(f)))

    declared = config.get("data_files")
    if isinstance(declared, list) and declared and isinstance(declared[0], dict):
        declared = {entry["split"]: entry["path"] for entry in declared}
    if isinstance(declared, dict):
        return {split: matching(patterns) for split, patterns in declared.items()}
    if declared:
        return {"train": matching(declared)}
    inside = {file: str(PurePosixPath(file).relative_to(folder)) for file in matching("**")}
    by_shard = collections.defaultdict(list)
    for file, path in inside.items():
        if shard := _SHARD.fullmatch(path):
            by_shard[shard[1]].append(file)
    for end in ("([-._ 0-9][^/]*)?/", "[-._ 0-9][^/]*$"):  # A folder's name, or else a file's.
        found = {
            split: [f for f, path in inside.items() if re.search(f"(^|[-._ 0-9/])({w}){end}", path)]
            for split, w in _SPLIT_WORDS.items()
        }
        if named := by_shard or {split: own for split, own in found.items() if own}:
            return named
    return {"train": list(inside)}


def _one_format(files: list[str]) -> list[str]:
    """Those of the commonest, as a repository may hold its data in two, or notes beside it."""
    counts = collections.Counter(map(_suffix, files))
    commonest = max(_SUFFIXES, key=counts.__getitem__)
    return [file for file in files if _suffix(file) == commonest]


def _suffix(file: str) -> str:
    suffix = os.path.splitext(plain_name(file))[1].lower()
    return suffix if suffix in _SUFFIXES else ""


def _some(names: list[str]) -> str:
    return ", ".join(names[:20]) + f" and {len(names) - 20} more" * (len(names) > 20)


@contextlib.contextmanager
def _errors_of(name: str, repository: str, revision: str) -> Iterator[None]:
    from huggingface_hub.errors import HFValidationError

    try:
        yield
    except HFValidationError as error:
        raise UserError(f"{name} is not a data set's name: {error}") from error
    except hub.failures() as error:
        problem = hub.explained(error, f"datasets/{repository}", revision, "is not in the cache")
        raise UserError(f"{name} {problem}.") from error
