import bz2
import gzip
import io
import lzma
import random
import re
import zipfile

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from lm.data import Corpus, read_inputs
from lm.data.formats import decoding
from lm.data.formats.files import File
from lm.errors import UserError
from support import made_up_prose

WESTERN = "Größe, déjà vu, ¿qué tal? São João på øen.\n\nThe end\n"
WINDOWS = "“It’s €5…” — she said, à côté.\n"
CHINESE = "春天来了，河边的柳树发芽了。孩子们在草地上放风筝，老人们在树下喝茶聊天。"
JAPANESE = "今日は天気がいいので、公園へ散歩に行きました。川のそばで子供たちが遊んでいます。\n"
RUSSIAN = "Вечером мы долго сидели у реки и говорили о том, что будет с нами через десять лет.\n"
POLISH = "Wczoraj był piękny dzień, więc poszliśmy nad rzekę i długo łowiliśmy małe świeże ryby.\n"
CZECH = "Děti čekají na nádraží, až přijede vlak. Příliš mnoho lidí věří, že štěstí přijde samo.\n"
FRENCH = """Il était une fois, dans un petit village près de la forêt, une fillette qu'on appelait
Hélène. Sa mère, très âgée, lui préparait chaque matin un café au lait et des crêpes. Où vas-tu
donc à cette heure ? demandait-elle. L'enfant répondait qu'elle allait à l'école, où le maître leur
enseignait l'histoire et la géographie. Noël approchait, et déjà les fenêtres étaient décorées.
"""
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
COMPRESSORS["zst"] = zstandard.ZstdCompressor(write_checksum=True).compress


@pytest.fixture
def read(tmp_path):
    def read(data, name="a naïve name.txt", encoding=""):
        (tmp_path / name).write_bytes(data)
        return "".join(chunk.text for chunk in Corpus(tmp_path / name, encoding=encoding).chunks())

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_encodings_marks_and_line_ends(read, encoding, mark, newline):
    for text in (FRENCH, WESTERN, CHINESE * 3, RUSSIAN, "plain\n", WINDOWS + "😀"):
        data = (mark + text.replace("\n", newline)).encode(encoding)
        assert read(data, encoding=encoding) == text
        if mark or encoding == "utf-8" or text == FRENCH:
            assert read(data) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (WESTERN, "latin-1"),
        (WESTERN * 50, "latin-1"),
        (WINDOWS * 50, "cp1252"),
        ("café", "latin-1"),
        ("„Ein Gruß“ für Käthe", "cp1252"),  # ß“ happens to be valid UTF-8.
        ("odd \x81 byte é", "latin-1"),
        ("Děti čekají", "cp1250"),
        (CZECH, "cp1250"),
        (CZECH * 10, "iso8859-2"),
        (POLISH * 10, "iso8859-2"),
        (FRENCH, "mac-roman"),
        (FRENCH, "cp850"),
        (JAPANESE, "iso2022-jp"),
    ],
    ids=lambda value: value[:9],
)
def test_a_code_page_is_read_rightly_or_asked_for(read, text, encoding):
    assert read(text.encode(encoding), encoding=encoding) == text
    try:
        assert read(text.encode(encoding)) == text or encoding == "iso2022-jp"  # It is ASCII.
    except UserError as error:
        assert "--encoding" in str(error)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (FRENCH, "cp1252"),
        ("café", "latin-1"),
        ("I don’t like it", "cp1252"),
        ("text,label\nLe café était très bon.,pos\n", "cp1252"),
        (WESTERN, "latin-1"),
        (WESTERN * 50, "latin-1"),
        (WINDOWS * 50, "cp1252"),
        ("„Ein Gruß“ für Käthe", "cp1252"),
        (FRENCH.replace("'", "’") * 30, "cp1252"),
        (RUSSIAN * 5, "cp1251"),
        (RUSSIAN * 5, "koi8-r"),
        (JAPANESE * 5, "shift-jis"),
        (CHINESE * 5, "gbk"),
        (POLISH * 10, "cp1250"),
    ],
    ids=lambda value: value[:9],
)
def test_a_common_code_page_needs_no_flag(read, text, encoding):
    assert read(text.encode(encoding)) == text


def test_a_named_encoding_leaves_unicode_alone(read):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read(CZECH.encode(encoding), encoding="cp1250") == CZECH
    with pytest.raises(UserError, match="not in that encoding"):
        read("plain".encode("utf-16-le"), encoding="utf-16")
    with pytest.raises(UserError, match="Unknown encoding 'hex'"):
        read(b"a", encoding="hex")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_first_accent_comes_megabytes_in(read, encoding):
    text = "plain words\n" * 250_000 + FRENCH
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("encoding", "reports"), [("latin-1", 1), ("utf-16-le", 1), ("utf-16", 0), ("utf-8", 0)]
)
def test_only_a_guess_is_reported_and_only_once(read, caplog, encoding, reports):
    for _ in range(2):
        read(FRENCH.encode(encoding))
    messages = caplog.messages
    assert len(messages) == reports
    assert all("a naïve name.txt" in m and re.search("1252|utf-16-le", m) for m in messages)


@given(st.text("a \r\né中😀", max_size=30), st.sampled_from(["utf-8", "utf-16"]), st.integers(1, 5))
def test_block_bounds_never_show(tail, encoding, size):
    head = "\ufeff" * (encoding == "utf-8") + "word " * 1000
    data = (head + tail).encode(encoding)
    blocks = (data[start : start + size] for start in range(0, len(data), size))
    expected = io.TextIOWrapper(io.BytesIO(data), encoding).read().lstrip("\ufeff")
    assert "".join(decoding.decode(blocks, File(None))) == expected


def test_only_lf_and_cr_end_a_line(tmp_path):
    line = "a\u2028b\x85c\fd\ve\u2029f"
    (tmp_path / "a.txt").write_bytes(f"{line}\n\nlast".encode())
    assert list(read_inputs(tmp_path / "a.txt")) == [line, "", "last"]
    assert Corpus(tmp_path / "a.txt", "lines").summary.documents == 2


@pytest.mark.parametrize("lines", [10, 100_000])
def test_damaged_utf8_names_its_line(read, lines):
    with pytest.raises(UserError, match=f"line {lines + 1}: the byte 0xE9"):
        read("déjà vu, été\r\n".encode() * lines + b"caf\xe9 au lait\n")


def test_a_character_cut_by_the_end_of_the_file_is_left_out(read):
    assert read(CHINESE.encode()[:-1]) == CHINESE[:-1]


def zipped():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", made_up_prose(500))
    return data.getvalue()


BINARY = {
    "random": random.Random(0).randbytes(5000),
    "random after a mark": b"\xff\xfe" + random.Random(1).randbytes(5000),
    "every byte": bytes(range(256)) * 8,
    "high bytes": bytes(range(128, 256)) * 8,
    "zeros": bytes(100),
    "strings": b"hello\0world" * 100,
    "tokens": np.random.default_rng(0).integers(0, 65, 4000).astype("<u2").tobytes(),
    "png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1\x08\x06",
    "zip": zipped(),
    "unfinished": made_up_prose(500).encode() + bytes(4096),
}


@pytest.mark.parametrize("kind", BINARY)
def test_binary_is_refused(read, kind):
    with pytest.raises(UserError, match="binary"):
        read(BINARY[kind])


@pytest.mark.parametrize(
    "data", [b"", b" \n\r\n", b"\xef\xbb\xbf", b"\xff\xfe", gzip.compress(b"", mtime=0)]
)
def test_empty_is_refused(read, data):
    with pytest.raises(UserError, match="is empty"):
        read(data)


@pytest.mark.parametrize("suffix", COMPRESSORS)
class TestArchives:
    def test_members_follow_each_other_whatever_the_name(self, read, suffix):
        text = made_up_prose(10_000) + CHINESE
        data = text.encode("utf-16")
        members = [COMPRESSORS[suffix](part) for part in (data[:1001], b"", data[1001:])]
        assert read(b"".join(members)) == text
        assert read(bytes(4).join([*members, b""]), f"padded.{suffix}") == text

    def test_every_cut_is_an_error(self, read, suffix):
        first, second = (COMPRESSORS[suffix](made_up_prose(3, seed).encode()) for seed in (0, 1))
        for size in set(range(len(first + second))) - {len(first)}:
            with pytest.raises(UserError, match="cut off"):
                read((first + second)[:size], f"a.txt.{suffix}")

    def test_a_damaged_later_member_is_an_error(self, read, suffix):
        member = COMPRESSORS[suffix](made_up_prose(100).encode())
        damaged = bytearray(member)
        damaged[len(member) // 2] ^= 0x55
        with pytest.raises(UserError, match=r"damaged|cut off"):
            read(member + damaged)


def test_zstd_may_begin_with_a_skippable_frame(read):
    assert read(b"\x50\x2a\x4d\x18\x04\0\0\0abcd" + zstandard.compress(b"text")) == "text"


def test_a_file_that_was_unpacked_but_not_renamed(read):
    assert read(b"BZh9 is how bzip2 begins", "a.bz2") == "BZh9 is how bzip2 begins"
