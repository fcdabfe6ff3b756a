"""Imported tokenizers, and their chat templates."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import (
    PIECES,
    SPECIALS,
    VOCAB_SIZE,
    numbered,
    write_json,
    write_model,
    write_tokenizer,
)

from lm.data import Corpus, chunking, tokenize_corpus
from lm.errors import UserError
from lm.pretrained import read_pretrained, write_pretrained
from lm.text import ByteTokenizer, definitions, load_tokenizer
from lm.text.imported import BYTE_OF, ImportedTokenizer

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n"
    "  {% if m.role == 'system' %}{{ raise_exception('No system role.') }}{% endif %}\n"
    "{{ m.role }}.{% generation %}{{ m.content }}{% endgeneration %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}bot.{% endif %}"
)


def imported(model, template="", **steps):
    definition = definitions.define(model, **steps)
    definitions.add_special_tokens(definition, SPECIALS)
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    rows = len(definitions.vocabulary(definition)) + 1
    return ImportedTokenizer(definitions.to_text(definition), rows, 0, [2], roles, template)


def byte_level(template=""):
    pieces = [*SPECIALS, *BYTE_OF, "Ġa", "ĊĠ", "Ã©"]
    merges = [("Ġ", "a"), ("Ċ", "Ġ"), ("Ã", "©")]
    return imported(
        {"type": "BPE", "vocab": numbered(pieces), "merges": merges},
        template,
        pre_tokenizer=definitions.byte_level(add_prefix_space=False),
        decoder=definitions.byte_level(),
    )


def leading_space():
    """As Llama 2's, which puts a space before every text."""
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    model = {"type": "BPE", "vocab": numbered([*PIECES, "▁a"]), "merges": [("▁", "a")]}
    return imported(model, normalizer={"type": "Sequence", "normalizers": steps})


def unigram():
    """As T5's, whose special tokens are its likeliest pieces."""
    scored = [(p, 0.0 if p in SPECIALS else -5.0) for p in [*PIECES, *"</>"]]
    return imported({"type": "Unigram", "vocab": scored, "unk_id": 3})


BYTE_LEVEL = byte_level(TEMPLATE)
TEXTS = st.lists(st.sampled_from([*SPECIALS, *"a é\n🙂"])).map("".join)


@given(TEXTS)
def test_text_comes_back_and_is_never_a_special_token(text):
    ids = BYTE_LEVEL.encode(text)
    assert BYTE_LEVEL.special_ids.isdisjoint(ids)
    assert BYTE_LEVEL.decode([0, *ids, 2]) == text


def test_a_unigram_model_spells_a_special_token_out():
    tokenizer = unigram()
    assert [tokenizer.piece(id) for id in tokenizer.encode("a</s>!")] == [*"a</s>", "<unk>"]


def test_every_row_of_the_table_has_a_name_of_its_own():
    pieces = [BYTE_LEVEL.piece(id) for id in range(BYTE_LEVEL.vocab_size)]
    assert len(set(pieces)) == len(pieces) and all(piece.split() == [piece] for piece in pieces)
    assert pieces[-4:] == ["▁a", "<U+000A>▁", "é", f"<unused:{len(pieces) - 1}>"]
    assert BYTE_LEVEL.decode([len(pieces) - 1]) == ""


@pytest.mark.parametrize("make", [byte_level, leading_space])
@pytest.mark.parametrize("text", ["a cat\n   a\n  and " * 9, "cat\n" * 30, "cat" * 30])
def test_a_corpus_in_chunks_has_the_ids_of_its_whole_text(tmp_path, monkeypatch, make, text):
    monkeypatch.setattr(chunking, "CHUNK_CHARACTERS", 17)
    (tmp_path / "text.txt").write_text(text)
    corpus, tokenizer = Corpus(tmp_path / "text.txt", "file"), make()
    assert len(list(corpus.chunks())) > 5
    assert (
        tokenize_corpus(corpus, tokenizer).read(0, 999).tolist() == tokenizer.encode(text).tolist()
    )


@given(TEXTS, st.booleans())
def test_only_the_template_writes_special_tokens(content, prompt):
    ids = BYTE_LEVEL.chat([{"role": "user", "content": content}], prompt).tolist()
    spelt = BYTE_LEVEL.encode
    assert ids == [0, *spelt(f"user.{content}"), 2, *spelt("bot." * prompt)]


@pytest.mark.parametrize(
    ("tokenizer", "said"),
    [
        (ByteTokenizer(), "no chat template"),
        (byte_level(), "no chat template"),
        (BYTE_LEVEL, "refuses these messages: No system role"),
        (byte_level("{% for %}"), "TemplateSyntaxError"),
        (byte_level("{{ messages.__class__.__name__ }}"), "SecurityError"),
        (byte_level("{{ strftime_now.__self__.year }}"), "SecurityError"),
        (byte_level("{{ lipsum.__globals__.os }}"), "SecurityError"),
        (byte_level("{{ ('{0.__class__.__name__}'|attr('format'))(messages) }}"), "SecurityError"),
        (byte_level("{% include 'config.json' %}"), "no loader"),
        (byte_level("{{ lipsum|tojson(default=range) }}"), "unexpected keyword"),
        (byte_level("{{ messages.clear() }}"), "SecurityError"),
    ],
)
def test_a_chat_that_cannot_be_rendered_says_why(tokenizer, said):
    with pytest.raises(UserError, match=said):
        tokenizer.chat([{"role": "system", "content": "a"}])


def test_the_stops_and_the_template_are_saved_with_a_run_and_with_an_export(tmp_path):
    folder = write_model(tmp_path / "model", "llama")
    write_tokenizer(folder, framed=False, chat_template=[{"name": "default", "template": TEMPLATE}])
    write_json(folder / "generation_config.json", {"eos_token_id": [4, 2, 999]})
    model = read_pretrained(folder)
    model.tokenizer.save(tmp_path / "saved")
    write_pretrained(model, tmp_path / "out")
    saved = load_tokenizer(tmp_path / "saved")
    assert saved.digest == model.tokenizer.digest
    for tokenizer in (saved, read_pretrained(tmp_path / "out").tokenizer):
        assert (tokenizer.vocab_size, tokenizer.stop_ids) == (VOCAB_SIZE, (2, 4))
        assert (tokenizer.chat_template, tokenizer.frame) == (TEMPLATE, ([], []))
        assert tokenizer.framed("").tolist() == [0]


# As early releases of the library spelt them: no model's type, and fields missing or renamed.
EARLY = {
    "BPE": {
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
        "decoder": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True},
        "model": {"vocab": {"Ġa": 7, **numbered([*SPECIALS, "a", "Ġ"])}, "merges": ["Ġ a"]},
    },
    "Unigram": {
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True},
        "model": {"unk_id": 3, "vocab": [[p, -2.0122928619384766] for p in [*SPECIALS, "▁a"]]},
    },
}


@pytest.mark.parametrize(
    ("kind", "ids", "digest"),
    [("BPE", [5, 7], "34025c3d699f64fb"), ("Unigram", [5, 5], "959e12cbde86f17b")],
)
def test_a_digest_does_not_depend_on_the_installed_library(tmp_path, kind, ids, digest):
    """The digests are those of the text that tokenizers 0.23 itself writes for these files."""
    folder = write_model(tmp_path / "model", "gpt2")
    write_json(folder / "tokenizer.json", {"version": "1.0", "added_tokens": [], **EARLY[kind]})
    model = read_pretrained(folder)
    assert model.tokenizer.encode("a a").tolist() == ids
    assert model.tokenizer.digest.startswith(digest)
    write_pretrained(model, tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").read_text("utf-8") == model.tokenizer.definition


def test_what_the_installed_library_writes_is_read(tmp_path):
    folder = write_model(tmp_path / "model", "llama")
    write_tokenizer(folder, chat_template=TEMPLATE)
    before, path = read_pretrained(folder).tokenizer, str(folder / "tokenizer.json")
    tokenizers.Tokenizer.from_file(path).save(path)
    write_pretrained(read_pretrained(folder), tmp_path / "out")
    text = "a cat</s> sat"
    for after in (read_pretrained(model).tokenizer for model in (folder, tmp_path / "out")):
        assert after.framed(text).tolist() == before.framed(text).tolist()
        turns = [{"role": "user", "content": text}]
        assert after.chat(turns).tolist() == before.chat(turns).tolist()


def test_a_special_token_may_lack_a_row(tmp_path):
    folder = write_model(tmp_path, "bart", vocab_size=len(PIECES))
    added = {len(PIECES): {"content": "<gap>", "special": True}}
    write_tokenizer(folder, mask_token="<gap>", added_tokens_decoder=added)
    tokenizer = read_pretrained(folder).tokenizer
    assert tokenizer.mask_id is None
    assert max(*tokenizer.special_ids, *tokenizer.encode("<gap>")) < tokenizer.vocab_size


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_older_files_serve_when_there_is_no_tokenizer_json(tmp_path, encoding, newline):
    def framed(name, text, files):
        folder = write_model(tmp_path / name, name)
        for file in folder.glob("tokenizer*"):
            file.unlink()
        for file, content in files.items():
            (folder / file).write_text(content, encoding, newline=newline)
        return read_pretrained(folder).tokenizer.framed(text).tolist()

    words = {
        "vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\ncafe\n##s\n",
        "added_tokens.json": '{"tea": 6}',
    }
    assert framed("bert", "Cafés tea [SEP]", words) == [2, 4, 5, 6, 1, 1, 1, 3]
    vocabulary = json.dumps({p: i for i, p in enumerate([*SPECIALS, "a", "Ġ", "Ġa"])})
    merged = {"vocab.json": vocabulary, "merges.txt": "#version: 0.2\nĠ a\n"}
    assert framed("roberta_masked", "a a", merged) == [0, 5, 7, 2]
    assert framed("gpt2", "a a", merged) == [5, 7]


CASINGS = [  # Whether tokenizer.json lowers, what its settings say, and what transformers does.
    (False, {"do_lower_case": True}, True),
    (True, {"do_lower_case": False}, False),
    (False, {}, True),
    (False, {"do_lower_case": True, "tokenizer_class": "PreTrainedTokenizerFast"}, False),
]


def word_pieces(folder, lowers, settings):
    write_model(folder, "bert")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "A"]
    definition = definitions.define(
        {"type": "WordPiece", "vocab": numbered(pieces), "unk_token": "[UNK]"},
        normalizer={"type": "BertNormalizer", "clean_text": True, "lowercase": lowers}
        | {"handle_chinese_chars": True, "strip_accents": None},
        pre_tokenizer={"type": "BertPreTokenizer"},
    )
    write_json(folder / "tokenizer.json", definition)
    write_json(folder / "tokenizer_config.json", settings)
    return folder


@pytest.mark.parametrize(("lowers", "settings", "lowered"), CASINGS)
def test_do_lower_case_overrules_berts_file(tmp_path, lowers, settings, lowered):
    tokenizer = read_pretrained(word_pieces(tmp_path, lowers, settings)).tokenizer
    assert tokenizer.encode("A").tolist() == [5 if lowered else 6]


@pytest.mark.peer
@pytest.mark.parametrize(("lowers", "settings", "lowered"), CASINGS)
def test_transformers_honours_do_lower_case_so_too(tmp_path, lowers, settings, lowered):
    auto = pytest.importorskip("transformers").AutoTokenizer
    tokenizer = auto.from_pretrained(word_pieces(tmp_path, lowers, settings))
    assert tokenizer.encode("A", add_special_tokens=False) == [5 if lowered else 6]
