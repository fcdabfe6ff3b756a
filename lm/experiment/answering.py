"""`lm.answer`: a reader of any kind, with or without a retriever."""

import os
from collections.abc import Sequence
from typing import Any

from lm.data.answers import QAExample
from lm.errors import require
from lm.kinds import show_for
from lm.problem.answers import TOP, Reader
from lm.saved.retrievers import load_retriever


def answer(
    model: Any,
    question: str | Sequence[str],
    context: str | Sequence[str] | None = None,
    index: Any = None,
    top: int = TOP,
    **settings: Any,
) -> Any:
    """The `Answer` to a question or, for a list of questions, a list of theirs.

    `context` is one text for all, or one for each. `index` is a folder or a retriever, whose `top`
    passages are read. The settings are `abstain`, `max_tokens` and, for a model that writes its
    answers, a `prompt` with `{question}` and `{context}`.
    """
    require((context is None) != (index is None), "Give a context or an index, and not both.")
    questions = [question] if isinstance(question, str) else list(question)
    is_shared = context is None or isinstance(context, str)
    contexts: Any = [context or ""] * len(questions) if is_shared else context
    require(len(contexts) == len(questions), "Give one context, or one for each question.")
    rows = [
        QAExample(*pair, place=f"Question {number:,}")
        for number, pair in enumerate(zip(questions, contexts, strict=True), 1)
    ]
    retriever = load_retriever(index=index) if isinstance(index, str | os.PathLike) else index
    answers = reader_for(model, settings, retriever, top).answers(rows)
    return answers[0] if isinstance(question, str) else answers


def reader_for(model: Any, settings: dict[str, Any], retriever: Any, top: int) -> Reader:
    module = show_for(model.kind)
    require(
        hasattr(module, "answer"),
        f"{model.name} is a {model.kind.replace('_', ' ')}, and cannot answer questions. Give a "
        "span extractor, an encoder-decoder or a chat model, or train one with --config=answer.",
    )
    return Reader(model, module.answer, settings, retriever, top)
