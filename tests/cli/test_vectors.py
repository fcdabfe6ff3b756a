"""word2vec, `lm embed` and `lm search` with word vectors, as a user runs them."""

import json
import subprocess
import sys

import numpy as np
import pytest

import lm
from lm.inference import Index
from lm.ui.figures import project
from support import call_lm, files_of, made_up_prose

ADJECTIVES = {"old", "quiet", "red", "small", "bright", "slow"}
GLOVE = "man 1 0 1\nwoman 0 1 1\nking 1 0 -1\nqueen 0 1 -1\napple -1 -1 0.1\n$x^$ -1 -1 0.3\n"


def as_json(*arguments, **options):
    return list(map(json.loads, call_lm(*arguments, "--json", **options).stdout.splitlines()))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("word2vec")
    (folder / "text.txt").write_text(made_up_prose(600).replace(" .", ".").title())
    keys = {"data.train": folder / "text.txt", "data.subsample": 0, "data.window": 1}
    keys |= {
        "model.width": 8,
        "train.steps": 30,
        "train.batch_size": 64,
        "optimizer.learning_rate": 0.2,
    }
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    done = call_lm("train", "--config=word2vec", f"--workdir={folder / 'run'}", *flags)
    assert "lm embed" in done.stdout
    return folder / "run"


@pytest.fixture
def glove(tmp_path):
    (tmp_path / "glove.txt").write_text(GLOVE)
    return tmp_path / "glove.txt"


def test_words_that_stand_in_the_same_places_become_neighbours(run):
    for row in as_json("embed", f"--model={run}", "--neighbours=red,Slow", "--top=5"):
        assert {n["word"] for n in row["neighbours"]} == ADJECTIVES - {row["word"].lower()}


@pytest.mark.parametrize("flags", [[], ["--format=glove"]])
def test_an_exported_file_is_the_same_model(run, tmp_path, flags):
    (said,) = as_json("export", f"--model={run}", f"--output={tmp_path / 'v.txt'}", *flags)
    assert said["format"] == ("glove" if flags else "word2vec")
    assert lm.load(tmp_path / "v.txt").digest == lm.load(run).digest


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.method=glove", "Unknown model.method"),
        ("data.window=0", "data.window must be"),
        ("data.window=20", "Raise that to 80"),
        ("tokenizer.min_count=99999", "Lower min_count"),
    ],
)
def test_bad_settings_write_nothing(run, tmp_path, key, message):
    flags = [f"--workdir={tmp_path / 'run'}", f"--config.data.train={run.parent / 'text.txt'}"]
    done = call_lm("train", "--config=word2vec", *flags, f"--config.{key}", status=2)
    assert message in done.stderr and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("mix {run} {run} --data={text} --output={new}", "needs a language model"),
        ("attention --model={run} --text=a --json", "has no attention"),
        ("train --config=translate --config.init={run} --workdir={new}", "not an encoder-decoder"),
        ("train --config=contrast --config.init={run} --workdir={new}", "no sentence vectors"),
        ("tokenize --model={text} --text=a", "has no tokenizer"),
    ],
)
def test_a_command_for_other_models_refuses_vectors(run, glove, tmp_path, command, message):
    arguments = command.format(run=run, text=glove, new=tmp_path / "new").split()
    assert message in call_lm(*arguments, status=2).stderr


def test_any_model_shows_its_tokens(run):
    assert len(as_json("tokenize", f"--model={run}", "--text=a b")[0]["ids"]) == 2


def test_analogies_similarities_and_benchmarks(glove, tmp_path):
    model = f"--model={glove}"
    (row,) = as_json("embed", model, "--analogy=man,king,woman", "--top=1")
    assert row["neighbours"] == [{"word": "queen", "cosine": pytest.approx(1)}]
    assert call_lm("embed", model, "--similarity=man,woman").stdout == "0.5000\n"
    assert call_lm("embed", model, "--similarity=man king,the queen").stdout == "0.0000\n"
    (tmp_path / "pairs.txt").write_text("man woman 9\nman king 5\nman queen 1\nman pear 0\n")
    (tmp_path / "questions.txt").write_text(": s\nman king woman queen\nman king woman apple\n")
    for command, flag in [("embed", "--benchmark"), ("eval", "--data")]:
        (scores,) = as_json(command, model, f"{flag}={tmp_path / 'pairs.txt'}")
        assert (scores["spearman"], scores["examples"], scores["skipped"]) == (1, 3, 1)
        assert "0.5000" in call_lm(command, model, f"{flag}={tmp_path / 'questions.txt'}").stdout


def test_one_vector_for_each_line(glove, tmp_path):
    flags, lines = ["embed", f"--model={glove}", "--input=-"], "man woman\n\nking\n"
    expected = [[0.5, 0.5, 1], [0, 0, 0], [1, 0, -1]]
    assert [row["vector"] for row in as_json(*flags, input=lines)] == expected
    assert np.loadtxt(call_lm(*flags, input=lines).stdout.splitlines()).tolist() == expected
    for status in (0, 2):  # The second would replace the file.
        call_lm(*flags, f"--output={tmp_path / 'v.npy'}", input=lines, status=status)
        assert np.load(tmp_path / "v.npy").tolist() == expected


@pytest.mark.parametrize("method", ["pca", "tsne"])
def test_plots_keep_clusters_apart(glove, tmp_path, method):
    pytest.importorskip("sklearn"), pytest.importorskip("matplotlib")
    noise = np.random.default_rng(0).normal(0, 0.05, (12, 5))
    points = project(np.repeat(np.eye(5)[:3], 4, 0) + noise, method)
    nearest = np.linalg.norm(points[:, None] - points, axis=-1).argsort(1)[:, :4]
    assert np.all(nearest // 4 == np.arange(12)[:, None] // 4)
    call_lm("embed", f"--model={glove}", f"--plot={tmp_path / 'map.svg'}", f"--method={method}")
    assert "<!-- queen -->" in (tmp_path / "map.svg").read_text().replace("  ", " ")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Say what to do"),
        (["--analogy=a,b"], "three words"),
        (["--neighbours=kign"], "Did you mean 'king'"),
        (["--neighbours=king", "--method=tsne"], "--method needs --plot"),
        (["--plot=map.txt"], "Cannot write a figure"),
    ],
)
def test_mistakes(glove, flags, message):
    assert message in call_lm("embed", f"--model={glove}", *flags, status=2).stderr


@pytest.fixture
def index(glove, tmp_path):
    (tmp_path / "corpus.txt").write_text("an apple\n\nthe king \x1b[2J\nno such words\nthe queen\n")
    flags = [f"--model={glove}", f"--corpus={tmp_path / 'corpus.txt'}", f"--index={tmp_path / 'i'}"]
    call_lm("search", *flags)
    before = files_of(tmp_path / "i")
    assert "exists" in call_lm("search", *flags, status=2).stderr
    assert files_of(tmp_path / "i") == before
    (tmp_path / "corpus.txt").unlink()
    return tmp_path / "i"


def test_an_index_answers_each_query_by_itself(index):
    rows = as_json("search", f"--index={index}", "--input=-", input="queen\n\nwhat\nking\n")
    assert [[hit["number"] for hit in row["hits"]] for row in rows] == [
        [5, 3, 1],
        [],
        [],
        [3, 5, 1],
    ]
    assert [hit["cosine"] for hit in rows[0]["hits"][:2]] == pytest.approx([1, 0.5])
    shown = call_lm("search", f"--index={index}", "--query=king", "--top=1").stdout
    assert "the king \\x1b[2J" in shown and "queen" not in shown


def test_an_index_knows_its_model(index, glove):
    flags = ["search", f"--index={index}", "--query=king"]
    moved = glove.rename(glove.with_name("moved.txt"))
    assert "--model" in call_lm(*flags, status=2).stderr
    call_lm(*flags, f"--model={moved}")
    glove.write_text(GLOVE.replace("0.1", "0.2"))
    assert "built by another model" in call_lm(*flags, status=2).stderr


def test_an_index_moves_with_its_model_and_follows_its_corpus(glove, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "corpus.txt").write_text("the king\nan apple\n")
    glove.rename(home / "glove.txt")
    flags = f"--model={home}/glove.txt", f"--corpus={home}/corpus.txt", f"--index={home}/i"
    call_lm("search", *flags)
    assert tmp_path.name not in (home / "i/index.json").read_text()
    home = home.rename(tmp_path / "moved")

    def search():
        done = call_lm("search", f"--index={home}/i", "--query=king", "--json")
        return [
            (hit["number"], hit["text"]) for hit in json.loads(done.stdout)["hits"]
        ], done.stderr

    assert search() == ([(1, "the king"), (2, "an apple")], "")
    (home / "corpus.txt").write_text("an apple\nthe queen\n")
    hits, said = search()
    assert (
        hits == [(2, "the queen"), (1, "an apple")] and "1 text(s) are gone and 1 are new" in said
    )
    (found,) = Index.load(home / "i").search(lm.load(home / "glove.txt"), ["king"])
    assert [(hit.number, hit.text) for hit in found] == hits
    (home / "corpus.txt").unlink()
    assert "corpus.txt does not exist" in search()[1]


def test_damage_and_newer_formats_are_refused(index):
    flags = ["search", f"--index={index}", "--query=king"]
    content = bytearray((index / "1.documents.npy").read_bytes())
    content[200] ^= 1
    (index / "1.documents.npy").write_bytes(content)
    assert "The index is damaged" in call_lm(*flags, status=2).stderr
    (index / "index.json").write_text('{"format": 4}')
    assert "Upgrade lm" in call_lm(*flags, status=2).stderr


def test_a_file_of_vectors_needs_no_jax(glove):
    code = "import sys, lm.cli.embed; lm.load(sys.argv[1]).neighbours('man')"
    subprocess.run(
        [sys.executable, "-c", f"{code}; sys.exit('jax' in sys.modules)", glove], check=True
    )
