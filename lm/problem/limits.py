"""Whether a model can read its data: pairs that are too long, and text that it cannot spell."""

import copy
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import FrozenConfigDict

from lm.data import Corpus, ExampleBatches, Labelled, Pairs
from lm.errors import require, require_choice
from lm.inference.scoring import require_spelt_corpus
from lm.problem.protocol import Plan, Setup, Splits, Start
from lm.text import Tokenizer
from lm.text.wrappers import sides

TOO_LONG = ("refuse", "cut", "drop")
LONGEST_FIT = 16_384  # Attention's cost grows with the square, so more is the user's choice.
LONGEST_COMMON = 1024  # Longer pairs never come in a full batch.
_SAMPLE_TEXTS = 1000

_log = logging.getLogger(__name__)


class Room(NamedTuple):
    """A context that has been fitted to the data."""

    setup: Setup  # With that context.
    usual: int  # The context before it was raised. It still sets the size of a batch.
    mean: int  # The tokens in an average pair.
    common: int  # Few pairs are longer. They get smaller batches, and do not pad the others.

    def applied(self, plan: Plan) -> Plan:
        """`plan`, with the settings and the facts that make a resume plan the same."""
        context, model = self.setup.data.context, self.setup.model
        if context == self.usual:
            return plan
        own = {"model.context": model.context} if "context" in model else {}
        batches, valid = plan.batches, plan.valid
        if isinstance(batches, ExampleBatches) and isinstance(valid, ExampleBatches):
            ours, valid = (dataclasses.replace(b, common=self.common) for b in (batches, valid))
            epoch = plan.steps_per_epoch * len(ours) / len(batches)
            plan = plan._replace(batches=ours, valid=valid, steps_per_epoch=epoch)
        return plan._replace(
            facts={**plan.facts, "context_raised": [self.usual, context]},
            settings={"data.context": context, **own},
            row_tokens=max(self.usual, self.mean),
        )


def make_room(
    setup: Setup,
    start: Start,
    parts: Sequence[tuple[Pairs, np.ndarray]],
    limit: int | None,
    too_long: str,
) -> Room:
    """Raises `data.context` to hold the pairs, unless the user set it. It may refuse longer ones.

    Args:
      parts: The training pairs with their lengths in tokens, and then the validation pairs.
      limit: The most tokens that the network can read, if there is such a limit.
      too_long: The problem's setting. Cutting and dropping are the caller's to do.
    """
    require_choice("problem.too_long", too_long, TOO_LONG)
    usual = context = setup.data.context
    if start.facts.get("context_raised", [0, 0])[1] == context:
        usual = start.facts["context_raised"][0]
    lengths = np.concatenate([own for _, own in parts])
    most = min(limit or LONGEST_FIT, LONGEST_FIT)
    needed = np.minimum(lengths, most) if too_long == "cut" else lengths[lengths <= most]
    if not setup.context_is_set and needed.max(initial=0) > context:
        context, model = int(needed.max()), copy.deepcopy(setup.model)
        _log.info("Raising data.context to %d tokens, to hold the %s.", context, parts[0][0].noun)
        if "context" in model:
            model.context = max(model.context, context)
        data = FrozenConfigDict({**setup.data, "context": context})
        setup = dataclasses.replace(setup, data=data, model=model)
    for pairs, own in parts:
        if not len(long := np.flatnonzero(own > context)):
            continue
        room = f"a data.context of {context:,} tokens"
        if not setup.context_is_set:
            room = f"{max(most, context):,} tokens, beyond which data.context does not grow"
        finding = (
            f"{pairs.name}, line {pairs.rows[long[0]].line}: {len(long):,} of {len(own):,} "
            f"{pairs.noun} are longer than {room}. This is the first."
        )
        longest = int(lengths.max())
        remedy = f"Set data.context={longest} to read them whole, or"
        if limit and longest > limit:
            remedy = f"The longest has {longest:,}, and this model reads at most {limit:,}. Set"
        require(too_long != "refuse", f"{finding} {remedy} problem.too_long=cut or drop.")
        require(
            too_long == "cut" or len(long) < len(own),
            f"{finding} None is left. {remedy} problem.too_long=cut.",
        )
        _log.warning("%s They are %s.", finding, "cut" if too_long == "cut" else "left out")
    read = np.minimum(parts[0][1], context)
    common = min(int(np.percentile(read, 95, method="lower")), LONGEST_COMMON)
    return Room(setup, usual, int(read.mean()), max(common, usual))


def position_limit(setup: Setup, network: Any) -> int | None:
    """The most tokens that `network` can be made to read. A new one has no limit."""
    if not setup.init:
        return None
    if hasattr(network, "stretched"):
        return network.context if network.stretched(network.context + 1) is network else None
    from lm.layers import Learned  # Imports jax, which counting can skip.

    is_table = network.positions == "learned" or isinstance(network.positions, Learned)
    return network.context if is_table or "context" in setup.model else None


def require_spelt(data: Splits[Any], tokenizer: Tokenizer) -> None:
    """Refuses data that `tokenizer` mostly cannot spell, going by a sample of each part."""
    if tokenizer.unk_id is None:
        return
    for part in (data.train, data.valid):
        if isinstance(part, Corpus):
            require_spelt_corpus(part, tokenizer)
        elif isinstance(part, Labelled):
            tokenizer.count_unknown(_sample(part.texts), f"the texts of {part.name}")
        elif isinstance(part, Pairs):
            for name, side in zip(("sources", "targets"), sides(tokenizer), strict=True):
                side.count_unknown(_sample(getattr(part, name)), f"the {name} of {part.name}")


def _sample(texts: Sequence[str]) -> Sequence[str]:
    return texts[:: len(texts) // _SAMPLE_TEXTS + 1]
