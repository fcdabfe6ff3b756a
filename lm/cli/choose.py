"""The commands that pick among texts by their likelihood."""

import contextlib
import dataclasses
import logging
import sys

from absl.flags import FlagValues

from lm.data import Question, read_inputs, read_questions
from lm.data.questions import READINGS, SCORED, read_label_questions
from lm.errors import require
from lm.inference import (
    Correcting,
    Reasoning,
    choice_accuracy,
    choose,
    choose_by_vote,
    group_accuracy,
    label_scores,
    with_examples,
)
from lm.inference.choosing import HYPOTHESIS, MEASURES, Choice
from lm.inference.correction import LINES_AT_ONCE, Correction, correct_batches
from lm.metrics.groups import Groups
from lm.metrics.intervals import CONFIDENCE
from lm.readable import visible
from lm.saved.loading import load
from lm.text.spelling import WORD
from lm.ui.decoding_flags import decoding_from, define_decoding, unescaped
from lm.ui.flags import (
    define,
    define_json,
    define_model,
    define_text_field,
    placement,
    require_needed,
)
from lm.ui.output import arriving_batches, print_json, print_table, print_text

_TEXTS = {
    "context": "What the choices follow. Without it they are whole texts.",
    "input": "A file, folder or glob of records, or - for standard input.",
    "template": r"The context of each record, as in 'Question: {goal}\nAnswer:'.",
    "text_field": "With --labels, the field that {text} stands for.",
    "answer_field": "The field that names the right choice or label, or that is always it.",
    "targets": "A file with the right answer to each question on a line.",
    "examples": "Answered questions, laid out as --input is, to put before each question.",
    "example_targets": "As --targets, for --examples.",
    "group_by": "A field. Each of its values gets an accuracy, with intervals and gaps.",
    "hypothesis": f"For a model of entailment. With --labels, the default is {HYPOTHESIS!r}",
}
_SAMPLING = ("max_tokens", "temperature", "top_k", "top_p")
_NEEDS = {
    "context": "choice",
    "text_field": "labels",
    **dict.fromkeys(["template", "labels", "choice_fields", "answer_field", "targets"], "input"),
    **dict.fromkeys(["group_by", "scored", "limit"], "input"),
    **dict.fromkeys(["shots", "example_targets"], "examples"),
    **dict.fromkeys([*_SAMPLING, "samples", "opening", "closing"], "reason"),
}

_log = logging.getLogger(__name__)


def define_choose(flags: FlagValues) -> None:
    define_model(flags)
    define(flags, "choice", (), "A candidate. Give it twice or more.")
    for name, text in _TEXTS.items():
        define(flags, name, str, text)
    text = "A field for each choice, or one that holds a list. Default: found by name."
    define(flags, "choice_fields", [], text)
    text = "How the answers name a choice. Default: the way that fits them all."
    define(flags, "answers_are", str, text, choices=READINGS)
    text = "Classify each text as one of these: negative,positive, or with words, 0=bad,1=good."
    define(flags, "labels", [], text)
    text = "The score that decides: the raw one, or that divided by the choice's length."
    define(flags, "by", "logprob", text, choices=MEASURES)
    text = "What counts: the whole sentence, the ending after its blank, or a pair's shared tokens."
    define(flags, "scored", "auto", text, choices=SCORED)
    define(flags, "limit", int, "Answer only the first so many questions.", lower_bound=1)
    text = "Goes between a context and a choice, unless white space is there already."
    define(flags, "separator", " ", text)
    define(flags, "shots", 4, "How many of --examples to show.", lower_bound=0)
    define(flags, "reason", False, "Sample chains of thought, which vote.")
    drawn = Reasoning.decoding
    define(flags, "samples", drawn.n, "Chains for each question.", lower_bound=1)
    define_decoding(flags, [*_SAMPLING, "seed", "long_prompt"], temperature=drawn.temperature)
    define(flags, "opening", Reasoning.opening, "Begins each chain.")
    define(flags, "closing", Reasoning.closing, "Leads from it to the choice.")
    define(flags, "summary", False, "Print only the accuracy.")
    define_json(flags)


def run_choose(flags: FlagValues) -> None:
    """Pick among candidates by their likelihood: one line out for each question that goes in.

    usage: lm choose --model=M [--context=TEXT] --choice=A --choice=B ...
           lm choose --model=M --input=FILE [--template=T] [--group_by=FIELD] [--summary]
           lm choose --model=M --input=FILE --labels=A,B [--template=T] [--examples=FILE --shots=K]
           lm choose ... --reason [--samples=N]
    """
    _check(flags)
    reasoning, labels, separator = _reasoning(flags), _labels(flags), unescaped(flags.separator)
    if flags.input:
        questions = _read(flags, labels, flags.input, flags.targets, flags.group_by or "")
        questions = questions[: flags.limit]
    else:
        questions = [Question(flags.context or "", flags.choice)]
    if flags.examples:
        examples = _read(flags, labels, flags.examples, flags.example_targets, "")
        questions = with_examples(
            questions, examples, flags.shots, flags.seed, separator, reasoning
        )
    answered = any(question.answer is not None for question in questions)
    for name in ("summary", "group_by"):
        message = f"--{name} needs answers. Set --answer_field or --targets."
        require(answered or not flags[name].value, message)

    model = load(flags.model, flags.trust_code, **placement(flags))
    if reasoning:
        choices = choose_by_vote(model, questions, reasoning, flags.by, separator)
    else:
        choices = choose(
            model, questions, flags.by, separator, flags.long_prompt, flags.hypothesis or ""
        )
    if not flags.summary:
        for question, choice in zip(questions, choices, strict=True):
            _print_choice(flags, question, choice, list(labels))
    if answered:
        _print_accuracy(flags, questions, choices)


def _check(flags: FlagValues) -> None:
    require(
        bool(flags.input) != bool(flags.choice),
        "Give either --input=FILE, or each candidate as --choice=TEXT. For the same choices after "
        "each text of a file, give --labels.",
    )
    require_needed(flags, _NEEDS)
    require(
        not (
            flags.labels and (flags.choice_fields or flags.answers_are or flags["scored"].present)
        ),
        "--labels gives the choices, so leave out --choice_fields, --answers_are and --scored.",
    )
    require(not (flags.reason and flags.hypothesis), "Give --reason or --hypothesis, but not both.")


def _labels(flags: FlagValues) -> dict[str, str]:
    parts = (item.partition("=") for item in flags.labels)
    labels = {label: words or label for label, _, words in parts}
    require(len(labels) == len(flags.labels), "--labels lists a label twice. Give each once.")
    return labels


def _reasoning(flags: FlagValues) -> Reasoning | None:
    if not flags.reason:
        return None
    decoding = dataclasses.replace(decoding_from(flags), n=flags.samples)
    return Reasoning(decoding, unescaped(flags.opening), unescaped(flags.closing))


def _read(
    flags: FlagValues, labels: dict[str, str], source: str, targets: str, group_by: str
) -> list[Question]:
    template, answer = flags.template and unescaped(flags.template), flags.answer_field or ""
    if labels:
        return read_label_questions(
            source, labels, template, flags.text_field or "", answer, targets, group_by
        )
    how = flags.answers_are or ""
    return read_questions(
        source, template, flags.choice_fields, answer, targets, how, group_by, flags.scored
    )


def _print_choice(flags: FlagValues, question: Question, choice: Choice, labels: list[str]) -> None:
    index, scores = choice.index, choice.scores
    if flags.json:
        row = {"choice": index, "text": question.choices[index], "answer": choice.answer}
        extras = {
            "label": labels and labels[index],
            "probabilities": labels and dict(zip(labels, choice.probabilities, strict=True)),
            "group": question.group,
            "reasonings": choice.reasonings,
        }
        print_json(
            row | {"tokens": choice.tokens} | scores | {k: v for k, v in extras.items() if v}
        )
    elif flags.input:
        numbers = (f"{score:.4f}" for score in scores[choice.by])
        print_text("\t".join([str(index), visible((labels or question.choices)[index]), *numbers]))
    else:
        for thought in choice.reasonings:
            print_text(thought.strip() + "\n")
        marks = ["*" if i in choice.best(choice.by) else "" for i in range(len(question.choices))]
        rows = zip(marks, question.choices, choice.tokens, *scores.values(), strict=True)
        print_table(rows, ["", "choice", "tokens", *scores])


def _print_accuracy(flags: FlagValues, questions: list[Question], choices: list[Choice]) -> None:
    """On stdout with --summary, and otherwise on stderr, after the answers."""
    result = choice_accuracy(choices)
    figures = {k: v for k, v in result._asdict().items() if k != "by_measure"}
    figures |= {f"accuracy_{measure}": value for measure, value in result.by_measure.items()}
    labelled = label_scores(questions, choices) if flags.labels else None
    if labelled:  # Its own accuracy would give a tie to the first label.
        figures = dataclasses.asdict(labelled) | figures
    grouped = group_accuracy(questions, choices) if flags.group_by else None
    if flags.summary and flags.json:
        if grouped:
            figures["groups"] = {name: group._asdict() for name, group in grouped.groups.items()}
            figures["gaps"] = [gap._asdict() for gap in grouped.gaps]
        print_json(figures)
        return
    single = [(name, x) for name, x in figures.items() if not isinstance(x, dict | list)]
    if flags.summary:
        print_table(single)
    else:
        _log.info("  ".join(f"{name} {round(value, 4)}" for name, value in single))
    with contextlib.redirect_stdout(sys.stdout if flags.summary else sys.stderr):
        if labelled and flags.summary:
            print()
            rows = ((label, *dataclasses.astuple(own)) for label, own in labelled.classes.items())
            print_table(rows, ("label", "precision", "recall", "f1", "support"))
        if grouped:
            _print_groups(flags.group_by, grouped)


def _print_groups(field: str, grouped: Groups) -> None:
    interval = f"{CONFIDENCE:.0%} interval"
    print()
    print_table(
        (
            (name, size, accuracy, f"[{low:.4f}, {high:.4f}]")
            for name, (size, accuracy, (low, high)) in grouped.groups.items()
        ),
        (field, "examples", "accuracy", interval),
    )
    if grouped.gaps:
        print()
        print_table(
            (
                (first, second, difference, f"[{low:+.4f}, {high:+.4f}]")
                for first, second, difference, (low, high) in grouped.gaps
            ),
            (field, "less", "gap", interval),
        )


def define_correct(flags: FlagValues) -> None:
    define_model(flags)
    text = "A file, folder or glob of lines or records, or - for standard input."
    define(flags, "input", str, text)
    define(flags, "text", str, "One text, in place of --input.")
    define_text_field(flags)
    text = "A word list or any text. Its words join the tokenizer's as possible replacements."
    define(flags, "words", str, text)
    text = "The nats that a replacement must gain for each edit. Lower marks more words."
    define(flags, "edit_cost", Correcting.edit_cost, text)
    text = "Replacements to score, for each word of a sentence. More is slower and finds more."
    define(flags, "tries", Correcting.tries, text)
    define(flags, "suggestions", Correcting.suggestions, "The most to propose for a word.")
    define(flags, "apply", False, "Print the text with each best replacement made.")
    define_json(flags)


def run_correct(flags: FlagValues) -> None:
    """Mark unlikely words, and propose replacements: one line out for each that goes in.

    usage: lm correct --model=M --text=SENTENCE
           lm correct --model=M --input=FILE [--apply] [--words=FILE] [--edit_cost=NATS]
    """
    require(
        (flags.input is None) != (flags.text is None), "Give either --input=FILE or --text=TEXT."
    )
    settings = Correcting(flags.edit_cost, flags.tries, flags.suggestions)
    lines = read_inputs(flags.words) if flags.words else ()
    words = {word for line in lines for word in WORD.findall(line)}
    model = load(flags.model, flags.trust_code, kinds=["language_model"], **placement(flags))
    fields = flags.text_field or "", model.text_field
    texts = [flags.text] if flags.input is None else read_inputs(flags.input, *fields)
    batches = arriving_batches(texts, flags.input, LINES_AT_ONCE)
    for result in correct_batches(model, batches, settings, words):
        if flags.json:
            marks = [
                mark._asdict() | {"suggestions": [s._asdict() for s in mark.suggestions]}
                for mark in result.marks
            ]
            print_json({"text": result.text, "corrected": result.corrected, "marks": marks})
        else:
            shown = result.corrected if flags.apply else _annotated(result)
            print_text(shown.replace("\n", r"\n"))  # A record may hold several lines.


def _annotated(result: Correction) -> str:
    text = result.text
    for start, end, word, suggestions in reversed(result.marks):
        listed = ", ".join(f"{s.word} {s.gain:+.1f}" for s in suggestions)
        text = f"{text[:start]}[{word} -> {listed}]{text[end:]}"
    return text
