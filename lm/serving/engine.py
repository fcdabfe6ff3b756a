"""Continuous batching: sequences join and leave a running batch between its tokens.

A step reads the whole of its cache. So there is a pool of sequences for each of a few capacities,
and a sequence that outgrows its pool is read again into the next. A pool steps either one row or
all its slots. So a capacity has few programs, which are all compiled at the start.
"""

import collections
import dataclasses
import itertools
import logging
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from lm.data.batches.buckets import pad
from lm.errors import UserError
from lm.inference import Decoding, TextModel, put_rows, take_rows
from lm.inference.decoding.generation import TextStream, ends_and_banned
from lm.inference.decoding.sampling import Samples
from lm.inference.decoding.search import DEAD_END, advance_once, backend_of
from lm.inference.decoding.speculation import Drafted
from lm.inference.protocol import Array, LanguageModel, State, extensible, for_generation, for_steps
from lm.inference.sliding import in_view, longest_prompt
from lm.text.chat import for_chat

SMALLEST_CAPACITY, GROWTH = 256, 4
SHORTEST_CHUNK, LONGEST_CHUNK = 32, 512  # Of a prompt. Between two, the other sequences go on.

_log = logging.getLogger(__name__)


class Token(NamedTuple):
    id: int
    logprob: float  # The model's own, before any temperature or penalty.
    top: list[tuple[int, float]]  # The likeliest tokens in its place, from the first down.


class Update(NamedTuple):
    """What has been added to a sequence. The last one has a `finish` or an `error`."""

    text: str = ""
    tokens: Sequence[Token] = ()
    prompt: Sequence[Token] = ()  # All of it but the first token, once, if it is to be scored.
    finish: str = ""  # "stop" or "length".
    error: Exception | None = None


class Full(Exception):
    """The queue has no room."""


@dataclasses.dataclass(eq=False)
class Job:
    """One sequence to continue. `report` is called in the engine's thread."""

    ids: np.ndarray
    decoding: Decoding
    report: Callable[[Update], None]
    spaced: bool = False  # As for `TextStream`.
    draw: int = 0  # Which of a prompt's samples it is.
    top: int = 0  # How many of the likeliest tokens to report at each place.
    scores_prompt: bool = False
    is_chat: bool = False  # Then it also ends where the template ends a turn.
    bias: Mapping[int, float] = dataclasses.field(default_factory=dict)  # Added to these logits.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    cancelled: bool = False  # Any thread may set it.


@dataclasses.dataclass(eq=False)
class _Row:
    job: Job
    search: Samples
    text: TextStream
    bias: np.ndarray  # [V]
    added: list[int] = dataclasses.field(default_factory=list)
    held: int = 0  # The tokens that its state has read.
    is_over: bool = False  # Only the engine's thread sets it.


class _Pool:
    """The rows that have one capacity. The state has one row, or else one for each slot."""

    def __init__(self, model: LanguageModel, backend: ModuleType, slots: int, capacity: int):
        self.model, self.backend, self.slots, self.capacity = model, backend, slots, capacity
        share = capacity // 8 if model.context else 0  # Each chunk attends to the whole cache.
        self.chunk = min(max(share, SHORTEST_CHUNK), LONGEST_CHUNK, capacity)
        self.rows: list[_Row | None] = []
        self.state: State = None

    def add(self, row: _Row, state: State) -> None:
        if not self.rows:
            self.rows, self.state = [row], state
            return
        if len(self.rows) == 1:
            alone, self.state = self.state, self.model.empty(self.slots, self.capacity)
            self._put(0, alone)
            self.rows += [None] * (self.slots - 1)
        slot = self.rows.index(None)
        self._put(slot, state)
        self.rows[slot] = row

    def keep(self, but: Sequence[_Row | None] = ()) -> None:
        """Frees the slots of the rows that are over, and of those in `but`."""
        self.rows = [None if not row or row.is_over or row in but else row for row in self.rows]
        used = [slot for slot, row in enumerate(self.rows) if row]
        if not used:
            self.rows, self.state = [], None
        elif len(used) == 1 < len(self.rows):
            self.state = self.backend.compiled(_take)(
                self.state, np.array(used, np.int32), self.backend
            )
            self.rows = [self.rows[used[0]]]

    def step(self) -> Iterator[tuple[_Row, np.ndarray]]:
        """Reads each row's newest token, and gives what it predicts, `[V]`."""
        tokens, mask = pad([np.array(row.added[-1:] if row else [], np.int32) for row in self.rows])
        logprobs, self.state = _read(self.model, self.backend, self.state, tokens, mask, False)
        for row, own in zip(self.rows, logprobs, strict=True):
            if row:
                row.held += 1
                yield row, own

    def _put(self, slot: int, state: State) -> None:
        put = self.backend.compiled(_put, donated="state")
        self.state = put(self.state, np.array([slot], np.int32), state, self.backend)


class Engine:
    """Use it in a `with`, which compiles all that a job can need and starts its thread.

    Args:
      slots: How many sequences are continued at once.
      context: The most tokens that a job may have, with its prompt.
      queue: How many more may wait.
    """

    def __init__(self, model: TextModel, slots: int, context: int, queue: int):
        if isinstance(model.model, Drafted):  # It serves one row at a time, and changes no text.
            model = dataclasses.replace(model, model=model.model.target)
        self.model, self.slots, self.context, self.queue = model, slots, context, queue
        # On an accelerator, text is drawn in a lower precision than figures are computed in.
        quick = for_generation(model.model)
        self._quick = extensible(quick)
        self._exact = self._quick if quick is model.model else extensible(model.model)
        self._backend, chatting = backend_of(self._quick), model
        if model.tokenizer.chat_template:
            chatting = dataclasses.replace(model, tokenizer=for_chat(model.tokenizer))
        self._limits = ends_and_banned(model), ends_and_banned(chatting)
        capacities = [min(model.model.context or context, context)]
        while model.model.context and capacities[0] >= GROWTH * SMALLEST_CAPACITY:
            capacities.insert(0, capacities[0] // GROWTH)
        self._pools = [_Pool(self._quick, self._backend, slots, size) for size in capacities]
        self._rows: list[_Row] = []
        self._reading = collections.deque[tuple[_Row, Iterator[None]]]()
        self._waiting = collections.deque[Job]()
        self._changed, self._is_open = threading.Condition(), True
        self._thread = threading.Thread(target=self._work, name="lm engine", daemon=True)

    def __enter__(self) -> "Engine":
        self._warm_up()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify()
        self._thread.join()

    def submit(self, jobs: Sequence[Job]) -> None:
        """Takes all of them, or else raises `Full`."""
        with self._changed:
            self._waiting = collections.deque(job for job in self._waiting if not job.cancelled)
            running = sum(not (row.is_over or row.job.cancelled) for row in self._rows)
            if running + len(self._waiting) + len(jobs) > self.slots + self.queue:
                raise Full
            self._waiting += jobs
            self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._rows or not self._is_open)
                if not self._is_open:
                    return
                while self._waiting and len(self._rows) < self.slots:
                    self._rows.append(row := self._row(self._waiting.popleft()))
                    self._reading.append((row, self._join(row)))
            try:
                self._advance()
            except Exception as error:  # Its message could hold a part of a prompt.
                where = "".join(traceback.format_tb(error.__traceback__))
                _log.error("Decoding failed with %s at:\n%s", type(error).__name__, where)
                for row in self._rows:
                    row.job.report(Update(error=error))
                    row.is_over = True
                self._reading.clear()
                for pool in self._pools:
                    pool.rows, pool.state = [], None
            self._rows = [row for row in self._rows if not row.is_over]

    def _advance(self) -> None:
        """A part of one prompt, and a token for each row that is past its prompt."""
        for row in self._rows:  # Here alone, so that a row leaves its pool before another comes.
            row.is_over |= row.job.cancelled
        self._reading = collections.deque(each for each in self._reading if not each[0].is_over)
        if self._reading:  # They take turns, so that a short prompt waits for no long one.
            row, parts = self._reading.popleft()
            if next(parts, self) is not self:
                self._reading.append((row, parts))
        for pool in self._pools:
            full = [row for row in pool.rows if row and row.held == pool.capacity]
            self._reading += ((row, self._join(row)) for row in full if not row.is_over)
            pool.keep(but=full)
            for row, logprobs in pool.step() if pool.rows else ():
                self._choose(row, logprobs)
            pool.keep()

    def _row(self, job: Job) -> _Row:
        size, decoding = self._quick.vocab_size, job.decoding
        search = Samples.of(size, [job.ids], decoding, *self._limits[job.is_chat], draws=[job.draw])
        search = search._replace(tokens=np.zeros((1, self.context), np.int32))  # One shape for all.
        bias = np.zeros(size, np.float32)
        bias[list(job.bias)] = list(job.bias.values())
        text = TextStream(self.model.tokenizer, job.ids, job.spaced, decoding.stop)
        return _Row(job, search, text, bias)

    def _join(self, row: _Row) -> Iterator[None]:
        """Reads what `row` has so far, a part at a time, and gives it a place in a pool."""
        job = row.job
        ids = in_view(self._quick, np.append(job.ids, np.array(row.added, np.int32)))
        pool = next((p for p in self._pools if len(ids) < p.capacity), self._pools[-1])
        scores = job.scores_prompt and not row.added
        for model, each in self._readers(scores):
            state, scored, size = model.empty(1, pool.capacity), list[Token](), pool.chunk
            for start in range(0, len(ids), size):
                if start:
                    yield
                part = ids[start : start + size]
                [logprobs], state = _read(model, self._backend, state, *pad([part], 1, size), each)
                if each:
                    following = ids[start + 1 : start + size + 1].tolist()
                    scored += (_token(id, logprobs[i], job.top) for i, id in enumerate(following))
                    logprobs = logprobs[len(part) - 1]
            if each:
                job.report(Update(prompt=scored))
        row.held = len(ids)
        self._choose(row, logprobs)
        if not row.is_over:
            pool.add(row, state)

    def _readers(self, scores: bool) -> list[tuple[LanguageModel, bool]]:
        """What reads a prompt, and whether it predicts each token. The last one's state is kept."""
        is_apart = not scores or self._exact is not self._quick
        return [(self._exact, True)] * scores + [(self._quick, False)] * is_apart

    def _choose(self, row: _Row, logprobs: np.ndarray) -> None:
        job, count = row.job, len(row.added)
        if not job.decoding.max_tokens:
            return _end(row, Update(finish="length"))
        token = self._draw(row, logprobs + row.bias)
        if token is None:
            return _end(row, Update(error=UserError(DEAD_END)))
        row.bias[token] -= job.frequency_penalty + job.presence_penalty * (token not in row.added)
        row.added.append(token)
        ended, is_last = token in self._limits[job.is_chat][0], count + 1 == job.decoding.max_tokens
        text = row.text.add([] if ended else [token], final=ended or is_last)
        finish = "stop" if ended or row.text.stopped else "length" * is_last
        row.is_over = bool(finish)
        return job.report(Update(text, [_token(token, logprobs, job.top)], finish=finish))

    def _draw(self, row: _Row, logits: np.ndarray) -> int | None:
        """None if no token is possible."""
        if not row.job.decoding.temperature:  # A program's call would cost far more than this.
            logits[self._limits[row.job.is_chat][1]] = -np.inf
            token = int(logits.argmax())
            return token if np.isfinite(logits[token]) else None
        count, advance = len(row.added), self._backend.compiled(advance_once)
        row.search = advance(row.search, logits[None], self._backend)
        is_drawn = np.asarray(row.search.steps)[0] > count
        return int(np.asarray(row.search.tokens)[0, count]) if is_drawn else None

    def _warm_up(self) -> None:
        """Takes rows through each pool in each way, and through each kind of sampling."""
        first, size = self.model.tokenizer.prompt("")[:1], self._quick.vocab_size
        for top_k, top_p, is_chat in itertools.product((0, 2), (1.0, 0.5), (False, True)):
            job = Job(first, Decoding(2, 1.0, top_k, top_p), lambda update: None, is_chat=is_chat)
            row = self._row(job)
            for _ in range(2):
                self._choose(row, np.zeros(size, np.float32))
        row.added, row.is_over = first.tolist(), False
        for pool in self._pools:
            for model, each in self._readers(True) + self._readers(False) * 2:
                state = model.empty(1, pool.capacity)
                for _ in range(2):
                    _, state = _read(
                        model, self._backend, state, *pad([first], 1, pool.chunk), each
                    )
                if model is self._quick and (None in pool.rows or len(pool.rows) < self.slots):
                    pool.add(dataclasses.replace(row), state)
                    list(pool.step())
            while pool.rows:
                list(pool.step())
                pool.keep(but=[next(filter(None, pool.rows))])
        if not self._quick.context and longest_prompt(self.model.model):
            # A window inside it reads afresh: a first chunk, and all its rows whenever it moves on.
            for rows, length in [(1, pool.chunk), (1, self.context), (self.slots, self.context)]:
                state = self._quick.empty(rows, self.context)
                self._quick.extend(state, *pad([first.repeat(length)], rows))


def _end(row: _Row, update: Update) -> None:
    row.is_over = True
    row.job.report(update)


def _token(id: int, logprobs: np.ndarray, count: int) -> Token:
    count = min(count, len(logprobs))
    best = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
    top = sorted(((own, float(logprobs[own])) for own in best), key=lambda each: -each[1])
    return Token(id, float(logprobs[id]), top)


def _read(
    model: Any, backend: ModuleType, state: State, tokens: Array, mask: Array, each: bool
) -> tuple[np.ndarray, State]:
    """`extend`, which may overwrite `state`."""
    model = model if each else for_steps(model, tokens.size)
    extend = backend.compiled(_each if each else _last, donated="state")
    logprobs, state = extend(model, state, tokens, mask, backend)
    return np.asarray(logprobs), state


def _last(model: Any, state: State, tokens: Array, mask: Array, backend: ModuleType) -> Any:
    return model.extend(state, tokens, mask)


def _each(model: Any, state: State, tokens: Array, mask: Array, backend: ModuleType) -> Any:
    return model.extend(state, tokens, mask, each=True)


def _take(state: State, rows: Array, backend: ModuleType) -> State:
    return take_rows(state, rows)


def _put(state: State, rows: Array, new: State, backend: ModuleType) -> State:
    return put_rows(state, rows, new)
