"""A reward model's scores, and the preferences that it gets most wrong."""

from collections.abc import Iterator

import numpy as np
from absl.flags import FlagValues

from lm.data.formats.decoding import open_inputs
from lm.data.formats.fields import TARGET, TEXT, Table
from lm.data.formats.records import open_table
from lm.data.formats.texts import holds_records
from lm.data.preferences import Response, has_sides, preference_roles, preferences_in, prompt_in
from lm.errors import require
from lm.kinds.reward_model.model import RewardModel
from lm.problem.panels import Inspected, affordable_rows
from lm.problem.show import compare as compare
from lm.readable import excerpt
from lm.ui.flags import define_label_field, define_too_long, given
from lm.ui.output import arriving_batches, print_json, print_scores, print_text
from lm.ui.panels import Listing, Panel

FLAG_GROUP = "For a reward model"
LOSS_PER_TOKEN = False

_BATCH, _WORST = 256, 5
_RESPONSES = ("response", "completion", "output", "answer")


def define_eval(flags: FlagValues) -> None:
    define_label_field(flags)
    define_too_long(flags)


define_compare = define_predict = define_eval


def run_eval(model: RewardModel, flags: FlagValues) -> None:
    scores = model.evaluate(flags.data, **given(flags, ["text_field", "label_field", "too_long"]))
    print_scores(vars(scores) | {"parameters": model.parameters}, flags.json)


def run_predict(model: RewardModel, flags: FlagValues) -> None:
    """A score for each line, text, chat, or prompt with its response; two for a preference."""
    rows = _inputs(flags.input, flags.text_field or "", flags.label_field or "")
    for batch in arriving_batches(rows, flags.input, _BATCH):
        responses = [response for row in batch for response in row.values()]
        scores = iter(model.score_responses(responses, flags.too_long or "").tolist())
        for row in batch:
            found = {name: next(scores) for name in row}
            if flags.json:
                print_json(found)
            else:
                print_text("\t".join(f"{score:.4f}" for score in found.values()))


def _inputs(source: str, text_field: str, label_field: str) -> Iterator[dict[str, Response]]:
    sides = label_field if "," in label_field else ""
    roles = *preference_roles(text_field, sides), TARGET.given(label_field).optional(), TEXT
    for opened in open_inputs(source):
        may_be_records = opened.file.is_pipe or holds_records(opened.file, "any")
        if not (table := may_be_records and open_table(opened, *roles)):
            yield from ({"score": Response.of("", line)} for line in opened)
        elif sides or (has_sides(table) and not label_field):
            yield from ({"chosen": a, "rejected": b} for a, b, _ in preferences_in(table))
        else:
            yield from ({"score": response} for response in _responses(table, label_field))


def _responses(table: Table, label_field: str) -> Iterator[Response]:
    prompt = table.roles[0]
    answer = table.asked(label_field, "label_field") or "".join(table.present(_RESPONSES)[:1])
    chat = table.present(["messages", "conversations"])[:1]
    if answer or not (chat or prompt.asked):
        text = answer or table.resolve(TEXT)[0]
    else:
        text = table.asked(prompt.asked, prompt.setting) or chat[0]
    for record in table:
        place = f"{table.name}, line {record.line}"
        require(text in record.fields, f"{place} has no {text}. Mend or remove the record.")
        yield Response.of(prompt_in(table, record) if answer else "", record.fields[text], place)


def disagreements(run: Inspected) -> Iterator[Panel]:
    if run.data is None:
        return
    pairs = run.data.valid.rows
    pairs = [pairs[i] for i in affordable_rows(run, [2 * len(p.chosen.whole) for p in pairs])]
    scores = run.model.score_responses([side for pair in pairs for side in pair[:2]], "cut")
    margins, rows = scores[::2] - scores[1::2], []
    for index in np.argsort(margins)[: min(_WORST, int(np.sum(margins < 0)))]:
        chosen, rejected, _ = pairs[index]
        prompt = chosen._replace(text=chosen.text[:0]).whole
        texts = prompt[-200:], chosen.whole[len(prompt) :], rejected.whole[len(prompt) :]
        rows.append([*(excerpt(text.strip()) for text in texts), f"{margins[index]:.2f}"])
    if rows:
        caption = (
            f"Where it most prefers the rejected response, of {len(pairs):,} validation pairs."
        )
        yield Listing("Disagreements", caption, ("prompt", "chosen", "rejected", "margin"), rows)


PANELS = [disagreements]
