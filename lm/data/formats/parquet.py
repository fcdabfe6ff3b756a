"""Parquet, a few rows and only the needed columns at a time."""

import contextlib
import tempfile
from collections.abc import Collection, Iterator
from typing import IO, Any

from etils import epath

from lm.data.formats.compression import decompress
from lm.data.formats.decoding import unreadable
from lm.data.formats.tables import field_key
from lm.errors import UserError, import_extra

_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 20  # Without a buffer, pyarrow reads a row group whole.


def read_parquet(path: epath.Path, wanted: Collection[str]) -> Iterator[dict[str, Any]]:
    """Each row. Columns are None, unread, unless `wanted`; if none is, unless they hold strings."""
    arrow = import_extra("pyarrow", "parquet")
    parquet = import_extra("pyarrow.parquet", "parquet")
    keys = set(map(field_key, wanted))
    with contextlib.ExitStack() as stack:
        file = _open_seekable(path, stack)
        try:
            table = parquet.ParquetFile(
                file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            schema = table.schema_arrow
            # Python's datetime cannot hold every time.
            timeless = [field.name for field in schema if not arrow.types.is_temporal(field.type)]
            columns = [n for n in schema.names if field_key(n) in keys] if keys else timeless
            columns = columns or [field.name for field in schema if "string" in str(field.type)]
            unread = dict.fromkeys(schema.names)
            for batch in table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
                yield from (unread | row for row in batch.to_pylist())
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(
                f"{path} is empty, cut off or not Parquet ({error}). Download or copy it again."
            ) from error


def _open_seekable(path: epath.Path, stack: contextlib.ExitStack) -> IO[bytes]:
    try:
        file = stack.enter_context(path.open("rb"))
    except OSError as error:
        raise unreadable(path, error) from error
    is_plain = file.read(4) == b"PAR1"
    file.seek(0)
    if is_plain:
        return file
    unpacked = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
    unpacked.writelines(decompress(file, str(path)))
    return unpacked
