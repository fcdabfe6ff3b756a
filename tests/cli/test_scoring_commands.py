"""eval, score, generate, export, compare and mix, on n-gram runs."""

import json
import logging
import math
import shutil
import sys

import pytest

import lm
from lm.cli.main import _exit_status
from lm.errors import UserError
from support import made_up_prose, run_lm


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Texts, and the runs `words`, `unigram` and `bytes`."""
    home = tmp_path_factory.mktemp("scoring é")
    for seed, name in enumerate(["train", "valid", "test"]):
        (home / f"{name}.txt").write_text(made_up_prose(60 if seed else 300, seed))
    (home / "escapes.txt").write_text("a\x1b[2J\x9b\u202e\tz\n" * 50, encoding="utf-8")
    runs = {
        "words": ("train", "words", "lines", 4),
        "unigram": ("train", "words", "lines", 1),
        "bytes": ("escapes", "bytes", "file", 3),
    }
    for name, (text, kind, split, order) in runs.items():
        config = lm.load_config("text:ngram")
        config.data.update(train=f"{home}/{text}.txt", valid=f"{home}/valid.txt", split=split)
        config.tokenizer.kind, config.model.order = kind, order
        lm.train(config, home / name)
    return home


@pytest.fixture
def command(home, capsys, monkeypatch):
    """Runs a command line in this process, and gives stdout, or stderr if it is to fail."""
    monkeypatch.chdir(home)

    def run(line, *more, status=0):
        actual = _exit_status([*line.split(), *map(str, more)])
        printed = capsys.readouterr()
        assert actual == status, printed.err
        return printed.err if status else printed.out

    return run


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_eval_keeps_the_contract(command, home):
    result, text = (
        strict(command("eval --model=words --data=test.txt --json")),
        made_up_prose(60, 2),
    )
    assert result["tokens"] == result["words"] == len(text.split()) + 60
    assert (result["bytes"], result["oov"]) == (len(text), 0)
    assert result["parameters"] == lm.load("words").parameters
    assert result["word_perplexity"] == pytest.approx(math.exp(result["nll"] / result["words"]))
    assert result["bits_per_byte"] == pytest.approx(result["nll"] / math.log(2) / len(text))
    assert f"{result['perplexity']:.4f}" in command("eval --model=words --data=test.txt")
    whole = strict(command("eval --model=words --data=test.txt --split=file --json"))
    assert whole["tokens"] == len(text.split())


def test_a_counted_model_needs_no_jax(home):
    done = run_lm("eval", "--model=words", "--data=test.txt", cwd=home, PYTHONPROFILEIMPORTTIME=1)
    assert "lm.inference" in done.stderr and " jax" not in done.stderr


def test_a_zero_probability_is_named_and_the_json_stays_valid(command, tmp_path, caplog):
    arpa, data = tmp_path / "closed.arpa", tmp_path / "a.txt"
    arpa.write_text("\\data\\\nngram 1=3\n\\1-grams:\n-99 <s>\n-0.3 </s>\n-0.3 a\n\\end\\\n")
    data.write_text("a\na b\n")
    with caplog.at_level(logging.WARNING):
        result = strict(command("eval --json --calibration --model", arpa, "--data", data))
    assert result["perplexity"] == "Infinity"
    assert result["zero_probability"] == {"token": "<unk>", "document": 2, "position": 2}
    assert "token 2 of document 2" in caplog.text
    rows = command("score --json --model", arpa, "--input", data).splitlines()
    assert strict(rows[1])["logprob"] == "-Infinity"


def test_eval_calibrates_ablates_and_plots(command, tmp_path):
    pytest.importorskip("matplotlib")
    line = "eval --model=words --data=test.txt"
    extra = "--calibration_data=valid.txt --ablation=truncate,shuffle --histories=1,3,5"
    plots = [f"--calibration_plot={tmp_path}/a.svg", f"--ablation_plot={tmp_path}/b.png"]
    result = strict(command(f"{line} {extra} --json", *plots))
    calibration = result["calibration"]
    assert (
        f"ECE {calibration['before']['reliability']['ece']:.4f}" in (tmp_path / "a.svg").read_text()
    )
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")
    assert [[p["history"] for p in a["points"]] for a in result["ablations"]] == [[1, 3, 5]] * 2
    cooled = strict(command(f"{line} --json --temperature={calibration['temperature']}"))
    assert math.log(cooled["perplexity"]) == pytest.approx(calibration["after"]["loss"])
    assert command(f"{line} {extra} --sample_tokens=77").count("on 77 tokens") == 3


def test_a_plot_names_the_extra_that_it_needs(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "[plots]" in command(
        "eval --model=words --data=test.txt --ablation_plot=a.png", status=2
    )


def test_score_gives_one_line_for_each_and_agrees_with_eval(command, home):
    text = "the cat sees\n\n\x1b[0m\x0bowl"
    done = run_lm("score", "--model=words", "--input=-", "--tokens", "--json", cwd=home, input=text)
    rows = [strict(line) for line in done.stdout.splitlines()]
    assert [row["pieces"] for row in rows[1:]] == [["</s>"], ["<unk>", "owl", "</s>"]]
    assert rows[0]["logprob"] == pytest.approx(sum(rows[0]["logprobs"]))
    plain = command("score --model=words --input=test.txt").splitlines()
    nll = lm.evaluate(lm.load("words"), "test.txt").nll
    assert sum(float(line.split("\t")[0]) for line in plain) == pytest.approx(-nll, abs=0.01)
    for flag in ("", "--tokens"):
        printed = command(f"score --model=bytes --input=escapes.txt {flag}")
        assert len(printed.splitlines()) == 50 and "\x1b" not in printed


def test_generated_text_cannot_drive_the_terminal(command, home):
    line = "generate --model=bytes --prompt=a --temperature=0 --max_tokens=13"
    assert strict(command(f"{line} --json")) == {"text": "\x1b[2J\x9b\u202e\tz\na"}
    assert command(line) == "a\\x1b[2J\\x9b\\u202e\tz\na\n"
    done = run_lm(*line.split(), "--prompt=猫", cwd=home, PYTHONIOENCODING="ascii")
    assert done.stdout.startswith("\\u732b")


def test_generate_passes_its_settings_on(command):
    settings = {"max_tokens": 9, "temperature": 3, "top_k": 6, "top_p": 0.7, "seed": 4}
    flags = [f"--{key}={value}" for key, value in settings.items()]
    text = strict(command("generate --model=words --prompt=the --json", *flags))["text"]
    assert text == lm.generate(lm.load("words"), "the", **settings) != ""


@pytest.mark.parametrize(("run", "split"), [("words", "lines"), ("bytes", "file")])
def test_an_exported_model_scores_as_its_run_does(command, tmp_path, run, split):
    for _ in range(2):  # An ARPA file may be replaced.
        command(f"export --model={run} --output", tmp_path / "m.arpa.gz")
    exported = lm.evaluate(lm.load(tmp_path / "m.arpa.gz"), "test.txt", split)
    assert exported.nll == pytest.approx(lm.evaluate(lm.load(run), "test.txt").nll)


def test_compare_prints_one_table(command):
    result = strict(command("compare unigram --data=test.txt words --json"))
    assert [(row["model"], row["verdict"]) for row in result["models"]] == [
        ("words", "best"),
        ("unigram", "worse"),
    ]
    assert result["models"][0]["perplexity"] == lm.evaluate(lm.load("words"), "test.txt").perplexity
    low, high = result["models"][1]["difference_interval"]
    assert f"[{low:+.2f}, {high:+.2f}]" in command("compare unigram words --data=test.txt")
    printed = command("compare words bytes --data=test.txt")
    assert "different tokenizers" in printed and "--split=file" in printed


def test_a_mixture_outlives_its_sources_and_goes_wherever_a_model_does(command, home, tmp_path):
    sources = tmp_path / "sources"
    shutil.copytree(home / "words", sources / "run")
    command("export --model=unigram --output", sources / "m.arpa")
    # The same words in another order, as another tool would list them.
    head, rest = (sources / "m.arpa").read_text().split("\\1-grams:\n")
    unigrams, tail = rest.split("\n\n", 1)
    turned = "\n".join(reversed(unigrams.splitlines()))
    (sources / "m.arpa").write_text(f"{head}\\1-grams:\n{turned}\n\n{tail}")
    (tmp_path / "odd.txt").write_text(made_up_prose(30, 3) + "owl owl red the . sees\n" * 3)

    data, mixed = f"--data={tmp_path}/odd.txt", tmp_path / "moved"
    fit = strict(
        command("mix --json", *sorted(sources.iterdir()), data, "--output", tmp_path / "m")
    )
    shutil.rmtree(sources)
    (tmp_path / "m").rename(mixed)
    unigram = lm.evaluate(lm.load("unigram"), tmp_path / "odd.txt").perplexity
    assert fit["components"][0]["perplexity"] == pytest.approx(unigram)
    assert fit["perplexity"] < min(part["perplexity"] for part in fit["components"])
    result = strict(command("eval --json --model", mixed, data))
    assert result["perplexity"] == pytest.approx(fit["perplexity"])
    assert len(command("score --input=test.txt --model", mixed).splitlines()) == 60
    assert command("generate --temperature=0 --model", mixed).startswith("the ")
    assert strict(command("compare --json words", mixed, data))["models"][0]["model"] == str(mixed)
    command("mix words", mixed, data, "--output", tmp_path / "nested")
    nested = lm.evaluate(lm.load(tmp_path / "nested"), tmp_path / "odd.txt")
    assert nested.perplexity == pytest.approx(fit["perplexity"], rel=1e-3)
    assert "not an n-gram" in command("export --output=x.arpa --model", mixed, status=2)


@pytest.mark.parametrize("existing", [False, True])
def test_a_failed_copy_leaves_nothing(home, tmp_path, monkeypatch, existing):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(lm.storage, "write_json", interrupt)
    output = tmp_path if existing else tmp_path / "new"
    with pytest.raises(KeyboardInterrupt):
        lm.mix([home / "words", home / "unigram"], home / "valid.txt", output)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "newer"),
        ({"split": "words"}, "damaged"),
        ({"components": []}, "damaged"),
        ({"components": [{"name": "1-words", "weight": 0.5}]}, "damaged"),
        ({"components": [{"name": "..", "weight": 1}]}, "damaged"),
        ({"components": [{"name": "gone", "weight": 1}]}, "missing"),
    ],
)
def test_a_damaged_mixture_is_refused(home, tmp_path, change, cause):
    lm.mix([home / "words", home / "unigram"], home / "valid.txt", tmp_path)
    path = tmp_path / "mixture.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=cause):
        lm.load(tmp_path)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("eval --model=words --data=none.txt", "does not exist"),
        ("eval --model=words --data=test.txt --histories=a", "whole numbers"),
        ("eval --model=words --data=test.txt --ablation=shufle", "Did you mean shuffle"),
        ("eval --model=words --data=test.txt --ablation_plot=test.txt", ".png"),
        ("eval --model=words --data=test.txt --temperature=0", "above 0"),
        ("score --model=words --input=none.txt", "does not exist"),
        ("generate --model=words --top_p=0", "top_p"),
        ("export --model=words --output=train.txt", "exists"),
        ("compare words --data=test.txt", "at least two"),
        ("compare words unigram --data=test.txt --splt=file", "Did you mean --split"),
        ("mix words --data=valid.txt --output=new", "at least two"),
        ("mix words bytes --data=valid.txt --output=new", "different vocabularies"),
        ("mix words unigram --data=valid.txt --output=bytes", "not an empty directory"),
        ("mix words unigram --data=valid.txt --output=test.txt", "not an empty directory"),
        ("mix words unigram --data=valid.txt --output=words/new", "inside the model"),
    ],
)
def test_a_mistake_is_explained_and_harms_nothing(command, home, line, cause):
    before = files(home)
    assert cause in command(line, status=2)
    assert files(home) == before


def test_a_shorter_context_hides_the_history_beyond_it(command):
    def nll(*flags):
        return strict(command("eval --model=words --data=test.txt --json", *flags))["nll"]

    assert nll("--context=3", "--stride=1") == pytest.approx(nll())  # All that a 4-gram reads.
    assert nll("--context=1") != pytest.approx(nll())
