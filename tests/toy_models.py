"""Language models whose right answers are known, for testing what is built on `LanguageModel`."""

import numpy as np
from scipy.special import log_softmax

from lm.classical import fit_ngram
from lm.data import Corpus, tokenize_corpus
from lm.inference import TextModel
from lm.text import fit_tokenizer


class Rule:
    """The model of a function from a history, as a tuple, to the next token's logits."""

    def __init__(self, logits, vocab_size, context=None):
        self.logits, self.vocab_size, self.context = logits, vocab_size, context

    def predict(self, history):
        assert 1 <= len(history) <= (self.context or len(history))
        return log_softmax(self.logits(tuple(map(int, history))))

    def score(self, tokens, mask):
        scores = np.zeros(mask[:, 1:].shape)
        for row, t in zip(*np.nonzero(mask[:, 1:]), strict=True):
            scores[row, t] = self.predict(tokens[row, : t + 1])[tokens[row, t + 1]]
        return scores

    def start(self, prompt, mask, capacity):
        rows = zip(prompt, mask, strict=True)
        return self._read([(list(row[real]), capacity) for row, real in rows])

    def step(self, state, token):
        return self._read([([*row, t], room) for (row, room), t in zip(state, token, strict=True)])

    def _read(self, state):
        assert all(len(row) <= capacity for row, capacity in state)
        return np.array([self.predict(row) for row, _ in state]), np.fromiter(state, object)


def chaotic(vocab_size=7, context=None, seed=0):
    """Any change to the history changes every prediction."""

    def logits(history):
        return np.random.default_rng([seed, len(history), *history]).normal(size=vocab_size)

    return Rule(logits, vocab_size, context)


def constant(probabilities, context=None):
    with np.errstate(divide="ignore"):
        logits = np.log(probabilities)
    return Rule(lambda history: logits, len(logits), context)


def stepped(model, tokens, mask, given):
    """What `score` should be, from `start` on each row's first `given[row]` tokens and `step`."""
    lengths, rows = mask.sum(1), np.arange(len(tokens))
    scores = np.full(mask[:, 1:].shape, np.nan)
    steps = (lengths - given).max()
    prompt = np.arange(tokens.shape[1]) < given[:, None]
    logprobs, state = model.start(tokens, prompt, given.max() + steps)
    for position in given + np.arange(steps)[:, None]:
        live = position < lengths
        token = np.where(live, tokens[rows, position.clip(max=tokens.shape[1] - 1)], 0)
        scores[live, position[live] - 1] = np.asarray(logprobs)[rows, token][live]
        logprobs, state = model.step(state, token.astype(np.int32))
    return scores


def counted(text, order=2, split="lines", smoothing="kneser_ney", name="model", **tokenizer):
    """An n-gram model of `text`."""
    corpus = Corpus.from_text(text, split)
    texts = (chunk.text for chunk in corpus.chunks())
    fitted = fit_tokenizer(texts, len(text), **({"kind": "words"} | tokenizer))
    model = fit_ngram(tokenize_corpus(corpus, fitted), None, fitted, order, smoothing)
    return TextModel(model, fitted, model.parameters, split, name=name)
