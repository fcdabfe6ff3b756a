"""Fine-tuning, distilling and quantizing, as a user does them."""

import json
import shutil

import numpy as np
import pytest
from tiny_models import references, weight, write_model

import lm
from lm.inference import Decoding
from lm.saved.loading import open_stored
from lm.training import Checkpoints
from lm.training.trees import named
from support import call_lm, made_up_prose

SHORT = {"train.steps": 20, "train.batch_size": 4, "optimizer.learning_rate": 0.02}
PAIRS = [(noun, " yes") for noun in dict.fromkeys(made_up_prose(50).split()) if len(noun) == 5]
PAIRS += [(noun[::-1], response) for noun, response in PAIRS]


def train(workdir, config, settings, **more):
    flags = (f"--config.{key}={value}" for key, value in settings.items())
    return call_lm("train", f"--config={config}", f"--workdir={workdir}", *flags, **more)


def figures(*arguments):
    return json.loads(call_lm(*arguments, "--json").stdout)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("adaptation")
    # One layer, three times as wide, so that its matrices are worth quantizing.
    tensors = {
        name: weight(name, [3 * size if size in (8, 24, 32) else size for size in shape]) / 2
        for name, shape in references()["gpt2"]["tensors"].items()
        if ".h.1." not in name
    }
    steady = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    write_model(home / "base", "gpt2", tensors, n_embd=24, n_layer=1, **steady)
    (home / "prose.txt").write_text(made_up_prose(60))
    records = (json.dumps({"prompt": prompt, "response": response}) for prompt, response in PAIRS)
    (home / "pairs.jsonl").write_text("\n".join(records))
    return home


@pytest.fixture(scope="module")
def lora(home):
    settings = SHORT | {"init": home / "base", "data.train": home / "pairs.jsonl", "lora.rank": 2}
    lm.train(lm.load_config("text", settings | {"freeze": "mlp"}), home / "lora")
    return home / "lora"


def test_a_pretrained_model_is_spared_the_optimizer_of_a_new_one(home):
    config = lm.load_config("text", {"init": str(home / "base")})
    assert config.optimizer.name == "adamw" and config.optimizer.learning_rate <= 2e-4


def test_lora_changes_only_its_targets_and_by_its_rank(home, lora):
    before, after = (named(open_stored(model).params) for model in (home / "base", lora))
    assert before.keys() == after.keys()
    for name, x in before.items():
        change = np.atleast_2d(after[name] - x[(slice(None),) * len(x.shape)])
        is_target = "mixer/" in name and name.endswith("kernel")
        assert np.linalg.matrix_rank(change, 1e-5) == (2 if is_target else 0), name


def test_a_lora_checkpoint_holds_the_factors_and_shares_the_base(lora):
    for saved in Checkpoints(lora).manifests().values():
        own = {name for name in saved["arrays"] if name not in saved["frozen"]["arrays"]}
        assert all("/lora/" in name or not saved["arrays"][name][0] for name in own)
        assert (lora / "checkpoints" / saved["frozen"]["folder"]).is_dir()


def test_eval_scores_the_responses_alone_and_training_improves_them(home, lora):
    for side, name in enumerate(("prompts", "responses")):
        (home / name).write_text("".join(pair[side] + "\n" for pair in PAIRS))
    tuned = figures("eval", f"--model={lora}", f"--data={home}/pairs.jsonl")
    aligned = f"--data={home}/prompts", f"--targets={home}/responses"
    assert figures("eval", f"--model={lora}", *aligned) == tuned
    assert (tuned["tokens"], tuned["bytes"]) == (5 * len(PAIRS), 4 * len(PAIRS))
    assert tuned["nll"] < 0.9 * lm.evaluate(lm.load(home / "base"), home / "pairs.jsonl").nll

    # The trainer's validation and the scorer agree, though only the first keeps the factors apart.
    model = lm.load(lora)
    scores = lm.evaluate(model, model.pairs(home / "pairs.jsonl").hold_out()[1])
    best = min(saved["valid_loss"] for saved in Checkpoints(lora).manifests().values())
    assert scores.nll / scores.tokens == pytest.approx(best, rel=1e-4)


def test_a_student_takes_its_teachers_tokenizer_and_comes_nearer_to_it(home):
    settings = SHORT | {"data.train": home / "prose.txt", "data.context": 8, "train.log_every": 5}
    settings |= {"model.width": 8, "model.layers": 0, "optimizer.name": "adam"}
    settings |= {"distil.teacher": str(home / "base"), "distil.weight": 1.0}
    rows = []
    lm.train(lm.load_config("text", settings), home / "student", [rows.append])
    assert rows[-1]["divergence"] < 0.7 * rows[0]["divergence"]
    student, teacher = open_stored(home / "student"), open_stored(home / "base")
    assert student.tokenizer.digest == teacher.tokenizer.digest and "teacher" not in student.params
    kept = Checkpoints(home / "student").best_params()[1]["teacher"]
    np.testing.assert_array_equal(kept["embedding"], teacher.params["embedding"][:, :])


def test_a_classifier_learns_from_a_linear_teacher_words_that_it_has_no_label_for(tmp_path):
    words = {"good": ["fine", "great", "lovely"], "bad": ["dull", "awful", "grim"]}

    def write(name, count, line):
        rows = [(label, word) for label in words for word in words[label][:count]]
        lines = (line.format(*row, number) for row in rows for number in range(10))
        (tmp_path / name).write_text("\n".join(lines))
        return str(tmp_path / name)

    everything = write("all.txt", 3, "{} ||| {} film {}")
    lm.train(lm.load_config("classify:linear", {"data.train": everything}), tmp_path / "teacher")
    settings = {"data.train": write("few.txt", 1, "{} ||| {} film {}"), "train.steps": 40}
    settings |= {"data.unlabelled": write("more.txt", 3, "{1} film {2}")}
    settings |= {"distil.teacher": str(tmp_path / "teacher"), "train.best_by": ""}
    lm.train(lm.load_config("classify:cbow", settings), tmp_path / "student")
    assert lm.evaluate(lm.load(tmp_path / "student"), everything).accuracy == 1

    shutil.rmtree(tmp_path / "teacher")
    other = {"data.train": everything, "model.cost": 1.0}
    lm.train(lm.load_config("classify:linear", other), tmp_path / "teacher")
    refusal = train(tmp_path / "student", "classify:cbow", settings, status=2).stderr
    assert "teacher (distil.teacher) has changed" in refusal

    write("few.txt", 1, "very {} ||| {} film {}")
    refusal = train(tmp_path / "other", "classify:cbow", settings, status=2).stderr
    assert "has the labels bad, good, and the data has very bad, very good" in refusal


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ("finetune", {}, "Add --config.init"),
        ("text", {"lora.rank": 2}, "Add --config.init"),
        ("text:ngram", {"freeze": "embedding"}, "not a neural network. Leave out freeze"),
        ("text:ngram", {"data.train": "{}/pairs.jsonl"}, "Only a network learns responses"),
        ("text", {"data.unlabelled": "{}/prose.txt"}, "for a classifier with a teacher"),
        ("text", {"distil.teacher": "{}/base"}, "reads at most"),
        ("masked_lm", {"data.carry": True}, "no use for data.carry"),
        ("contrast", {"tokenizer.sampling": 0.1}, "no use for tokenizer.sampling"),
        ("word2vec", {"seed": -1}, "seed must be"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(home, tmp_path, config, settings, message):
    settings = {"data.train": "{}/prose.txt", "tokenizer.kind": "bytes"} | settings
    settings = {key: str(value).format(home) for key, value in settings.items()}
    assert message in train(tmp_path / "run", config, settings, status=2).stderr
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def small(home, lora):
    data = f"--data={home}/pairs.jsonl"
    report = figures("quantize", f"--model={lora}", f"--output={home}/small", data)
    return home / "small", report


def test_quantize_reports_what_eval_then_finds(home, lora, small):
    folder, report = small
    for model, side in [(lora, "before"), (folder, "after")]:
        scores = lm.evaluate(lm.load(model), home / "pairs.jsonl")
        assert report[side]["perplexity"] == scores.perplexity
        assert report["float32_bytes"] == 4 * scores.parameters
    assert 0 < abs(report["after"]["perplexity"] / report["before"]["perplexity"] - 1) < 0.02
    held = named(lm.load(folder).model.params).values()
    assert sum(x.nbytes for x in held) == report["bytes"] < 0.6 * report["float32_bytes"]


def test_a_quantized_model_exports_the_weights_that_it_stands_for(small, tmp_path):
    call_lm("export", f"--model={small[0]}", f"--output={tmp_path}/exported")
    table = open_stored(small[0]).params["embedding"].full()
    np.testing.assert_array_equal(
        open_stored(tmp_path / "exported").params["embedding"][:, :], table
    )


def test_with_no_data_a_language_model_is_measured_on_its_own_text(home, tmp_path, monkeypatch):
    monkeypatch.setattr("lm.kinds.language_model.show._SAMPLES", Decoding(max_tokens=6))
    done = call_lm("quantize", f"--model={home}/base", "--bits=4", f"--output={tmp_path}")
    assert "On text drawn from the original" in done.stdout and "perplexity" in done.stdout


def test_quantize_overwrites_nothing_and_damage_is_noticed(home, small, tmp_path):
    def refusal(model, output, *flags):
        return call_lm(
            "quantize", f"--model={model}", f"--output={output}", *flags, status=2
        ).stderr

    assert "not an empty directory" in refusal(home / "base", home)
    assert "quantized already" in refusal(small[0], tmp_path / "new")
    assert "not a neural network" in refusal(home / "prose.txt", tmp_path / "new")
    assert "absent.txt" in refusal(home / "base", tmp_path / "new", "--data=absent.txt")
    assert not (tmp_path / "new").exists()
    weights = shutil.copytree(small[0], tmp_path / "copy") / "quantized.safetensors"
    content = weights.read_bytes()
    weights.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(lm.errors.UserError, match="missing or damaged"):
        lm.load(tmp_path / "copy")
