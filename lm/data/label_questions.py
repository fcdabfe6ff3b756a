"""Texts to classify, as questions whose choices are the labels."""

from collections.abc import Mapping, Sequence

from lm.data.formats.files import Source, shown
from lm.data.formats.texts import Fields, read_examples
from lm.data.labels import clean_label, unify
from lm.data.questions import Question, fill, read_answers, reasoning_of, slots
from lm.errors import require

TEMPLATE = "Text: {text}\nLabel:"


def read_label_questions(
    source: Source,
    labels: Sequence[str] | Mapping[str, str],
    template: str | None = None,
    text_field: str = "",
    label_field: str = "",
    targets: Source | None = None,
) -> list[Question]:
    """A question for each row of any file that a classifier reads. Its label is the answer.

    Args:
      source: A file, a folder or a glob. "-" is standard input.
      labels: The choices, or a mapping from each label in the file to the words that stand for it.
      template: The context, with `{text}` for the text and `{field}` for any other field.
      text_field: The field that holds the text. Unset, it is found if it is plain.
      label_field: Likewise for the label. The rows need not have one.
      targets: A file with the label of each text on a line.
    """
    template = TEMPLATE if template is None else template
    require(slots(template), f"The template has no slot for the text. Write it as {TEMPLATE!r}.")
    known = list(map(clean_label, labels))
    choices = list(labels.values() if isinstance(labels, Mapping) else labels)
    asked = Fields(text_field, label_field)
    examples = read_examples(source, asked, labels="unread" if targets else "optional", known=known)
    rows = [(f"{row.file or shown(source)}, line {row.line}", row) for row in examples]
    given = read_answers(targets, len(rows)) if targets else [(p, row.label) for p, row in rows]
    found = unify([clean_label(text) for _, text in given], known, shown(source))
    questions = []
    for (place, row), (source_of_label, _), label in zip(rows, given, found, strict=True):
        require(
            not label or label in known,
            f"{source_of_label}: the label {label!r} is not one of {', '.join(known)}. List it, "
            f"with the words that stand for it, as in labels={label}=WORDS,...",
        )
        fields = {**(row.fields or {}), "text": row.text}
        context, answer = (
            fill(template, fields, choices, place),
            known.index(label) if label else None,
        )
        questions.append(Question(context, choices, answer, reasoning_of(fields), place))
    return questions
