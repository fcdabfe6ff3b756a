"""Tells what lm wrote from the user's data, so that no folder of texts includes it."""

import os
import re
import zlib

from etils import epath

from lm import storage

_HEAD_BYTES = 1 << 11
# A folder is lm's if it has a file of this name, and beside it one that matches the pattern.
_FOLDERS = {
    "provenance.jsonl": r"config\.json",
    "metrics.jsonl": "checkpoints|tensorboard",
    "config.json": r"\.lock|.*\.safetensors",  # A run that is starting, or an exported network.
    "sweep.json": r"runs|results|\.lock",
    "index.json": r"index\.np[yz]|\d+\.passages\.npy",
    "mixture.json": "components",
    "quantized.json": r"quantized\.safetensors",
    "store.json": r"starts\.bin",
    "tokenizer.json": r"tokenizer\.model|definition\.json",
}
_FILES = re.compile(
    rb'(?=\s*<|\x89PNG).{0,1024}(<meta name="generator" content="lm report|lm, with matplotlib)'
    rb"|\s*\\data\\\s+ngram |# The tokens are those of a \w+ tokenizer"  # ARPA.
    rb"|\d+ \d+\n\S+( -?\d[\d.e+-]*){2,}(\n|$)|\S+( -?\d+\.\d{5,}(e[+-]\d+)?){4}"  # Word vectors.
    rb"|\x93NUMPY|%PDF-1\.4\n%\xac\xdc \xab\xba"  # The latter is matplotlib's.
    rb'|\{\n  "format": \d+,\n  "kind": "\w+",\n  "lowercase"',  # A tokenizer.
    re.DOTALL,
)
_LIKELY = (".html", ".arpa", ".arpa.gz", ".vec", ".png", ".svg")


def is_own_output(path: epath.Path) -> bool:
    """Whether it is a run, a sweep, an index, a cache, a report, a figure or an exported model."""
    try:
        return _is_own_folder(path) if path.is_dir() else _is_own_file(path)
    except (OSError, zlib.error):  # Whoever reads it will say what is wrong.
        return False


def _is_own_folder(path: epath.Path) -> bool:
    names = [child.name for child in storage.children(path)]
    if any(any(map(re.compile(_FOLDERS[n]).fullmatch, names)) for n in names if n in _FOLDERS):
        return True
    caches: list[storage.PathLike] = [storage.cache_dir() / name for name in ("tokens", "compiled")]
    caches += map(os.path.expanduser, filter(None, [os.getenv("JAX_COMPILATION_CACHE_DIR")]))
    return os.path.realpath(path) in map(os.path.realpath, caches)


def _is_own_file(path: epath.Path) -> bool:
    if re.fullmatch(
        r"slurm-\d+\.out|.*\.(xplane\.pb|trace\.json\.gz)", path.name
    ):  # A log, a profile.
        return True
    # Opening a pipe would wait, and opening each object of a bucket would be slow.
    if not (path.name.endswith(_LIKELY) if storage.is_remote(path) else os.path.isfile(path)):
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith(b"\x1f\x8b"):
        head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
    return _FILES.match(head) is not None
