"""Giving each text a label, with a network or with a model that is fitted in one go."""

import abc
import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from ml_collections import FrozenConfigDict

from lm.config import build
from lm.config.names import resolve
from lm.config.specs import from_plain
from lm.data import Labelled, read_labelled
from lm.data.batches.texts import TOO_LONG
from lm.data.copies import one_spelling
from lm.data.formats.files import Source
from lm.data.formats.texts import Fields
from lm.data.labelled import read_unlabelled
from lm.errors import require, require_choice
from lm.kinds.classifier.model import Classifier, LabelModel, Predictor
from lm.metrics.calibration import calibrated, temper
from lm.metrics.thresholds import SHIFTS, best_shift, rarity
from lm.problem.bodies import head_for
from lm.problem.corpora import RUNNING_TEXT, located, new_tokenizer, require_data
from lm.problem.protocol import Fitted, Measurement, Plan, Problem, Setup, Splits, Start, Summary
from lm.problem.splits import split
from lm.saved.directory import RunDirectory
from lm.saved.loading import open_stored
from lm.saved.stored import Contents, Stored
from lm.text import Tokenizer

if TYPE_CHECKING:
    from lm.classical.classifiers import Family

VALID_WORK = 5e12  # The most characters times parameters that a network's closing figures read.
ENOUGH_RARE = 100  # With fewer validation rows of rare labels, folds help to choose thresholds,
MOST_FOLDED = 200_000  # unless rows times labels are more than this.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Examples(Splits[Labelled]):
    unlabelled: Sequence[str] = ()  # For a teacher to label.
    teacher: str = ""  # Its digest. It makes labels, so it is part of the data.

    @property
    def digests(self) -> dict[str, str]:
        parts = {"train": self.train, "valid": self.valid}
        if self.unlabelled:
            parts["unlabelled"] = self.train.select([]).with_unlabelled(self.unlabelled)
        digests = {name: part.digest for name, part in parts.items()}
        return digests | {"teacher": self.teacher} if self.teacher else digests


class Trial(NamedTuple):
    """What a fitted model makes of rows that it has not seen."""

    logits: np.ndarray  # [N, K]
    targets: np.ndarray


@dataclasses.dataclass(frozen=True)
class Supervised(Problem):
    """What is alike whether a text gets one label, several or a number."""

    model_class: ClassVar[type[Predictor]]

    refit: bool = False  # Fit again with the rows that were held out. Not for a network.
    aim_steps: int = 1000  # With train.epochs=0, a network takes the epochs that come nearest.
    too_long: str = "split"  # Or "cut": for a text that a network's context cannot hold.

    @abc.abstractmethod
    def read_file(
        self, data: Source, targets: Source | None, asked: Fields, train: Labelled | None
    ) -> Labelled:
        """Given `train`, it follows its fields and its spelling of labels."""

    @abc.abstractmethod
    def facts(self, setup: Setup, train: Labelled, labels: Sequence[str]) -> dict[str, Any]:
        """What the training rows say of the targets, such as each label's `rarity`."""

    @abc.abstractmethod
    def tune(self, trials: Sequence[Trial], facts: Mapping[str, Any]) -> tuple[dict, float]:
        """A fitted model's further facts, such as its temperature, and its validation loss."""

    @abc.abstractmethod
    def own(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        """The fields that `model_class` adds."""

    def targets(self, part: Labelled, facts: Mapping[str, Any]) -> np.ndarray:
        """As a network learns them."""
        return part.targets(facts["labels"])

    def inherit(self, setup: Setup, origin: Stored) -> dict[str, Any]:
        keeps_head = setup.head is not None and not origin.made_by(self)
        head = setup.head if keeps_head else head_for(origin, origin.made_by(self))
        return {"head": head, "data.context": origin.context_within(setup.data.context)}

    def read(self, setup: Setup) -> Examples:
        data = setup.data
        require_data(data, "examples")
        setup.refuse("A classifier", *RUNNING_TEXT, "tokenizer.sampling")
        require(
            not setup.vectors or (setup.is_neural and not setup.init),
            "Word vectors start a new network, such as classify:cnn. Leave out vectors or init.",
        )
        require_choice("problem.too_long", self.too_long, TOO_LONG)
        if self.model_class is not Classifier:
            setup.refuse(
                "A model of several labels or a number", "distil.teacher", "data.unlabelled"
            )
        fields = Fields(data.text_field, data.label_field)
        train = self.read_file(located(data.train), located(data.train_targets), fields, None)
        train.require_classes()
        classes = f" of {len(train.classes)} classes" if len(train.classes) > 1 else ""
        _log.info("Read %s examples%s.", f"{len(train):,}", classes)
        # A new encoder learns a vector that marks each text of a pair.
        marks = train.is_paired and not setup.init and setup.model.get("segments") == 0
        more: dict[str, Any] = {"settings": {"model.segments": 2} if marks else {}}
        if setup.is_neural and not setup.best_by_is_set and self._has_rare(setup, train):
            more["settings"]["train.best_by"] = "f1"
        more["teacher"] = _teacher(setup)
        if not data.valid:
            return split(setup, train, None, Examples, unlabelled=_unlabelled(data, train), **more)
        valid = self.read_file(located(data.valid), located(data.valid_targets), fields, train)
        require(
            set(valid.classes) & set(train.classes),
            f"{valid.name} has none of the labels of {train.name}. Check data.valid.",
        )
        more["unlabelled"] = _unlabelled(data, train, valid)
        return split(setup, train, valid, Examples, **more)

    def plan(self, setup: Setup, data: Examples, start: Start) -> Plan | Fitted:
        plan: Plan | Fitted
        if setup.is_neural:
            from lm.kinds.classifier.network import plan_network

            teacher = _fair_teacher(setup, data) if setup.distil.teacher else None
            plan = plan_network(setup, data, start, self, data.unlabelled, teacher)
        else:
            plan = self._fit(setup, data)
        fields = {"text_field": data.train.text_field, "label_field": data.train.label_field}
        paired = {"paired": True} if data.train.is_paired else {}
        return plan._replace(facts={**plan.facts, **fields, **paired})

    def load(self, stored: Stored) -> Any:
        return self._wrap(_model(stored, self.too_long), stored.facts, stored.name)

    def summary(self, model: Predictor, data: Examples) -> Summary:
        figures = model.held_out
        if figures is None:
            work = sum(map(len, data.valid.texts)) * model.parameters
            sample = data.valid.select(np.arange(0, len(data.valid), int(work // VALID_WORK) + 1))
            figures = _figures(model.evaluate(sample))
        caption = f"on {figures['examples']:,} validation rows"
        if self.refit and data.whole and model.held_out:
            caption += ", before it was fitted to them too"
        unlabelled = (data.whole or data.train).unlabelled
        figures = {"parameters": model.parameters, **figures, "unlabelled": unlabelled}
        return Summary(caption, figures, "predict --input=FILE")

    def measure(self, model: Predictor, data: Examples, valid_bytes: int) -> Measurement:
        # A model that was fitted to the validation rows too has kept its figures from before that.
        scores = (data.valid is not data.fold and model.held_out) or vars(
            model.evaluate(data.valid)
        )
        return Measurement(scores, answers=int(scores["examples"]))

    def before_refit(self, setup: Setup, data: Examples, name: str = "model") -> Any:
        """The fitted model as it was before it learned the rows that were held out."""
        fit: Any = dataclasses.replace(self, refit=False)._fit(setup, data)
        return self._wrap(fit.model, fit.facts, name)

    def _wrap(self, model: LabelModel, facts: Mapping[str, Any], name: str = "model") -> Predictor:
        return self.model_class(
            model,
            facts.get("temperature", 1.0),
            facts.get("text_field", ""),
            facts.get("label_field", ""),
            name,
            facts.get("held_out"),
            facts.get("paired", False if "text_field" in facts else None),
            **self.own(facts),
        )

    def _has_rare(self, setup: Setup, train: Labelled) -> bool:
        """A user's own task may give no F1."""
        has_f1 = setup.task and "f1" in getattr(resolve(setup.task["call"]), "better", ())
        return bool(has_f1) and any(self.facts(setup, train, train.classes).get("rarity", ()))

    def _fit(self, setup: Setup, data: Examples) -> Fitted:
        from lm.classical.classifiers import FAMILIES  # Here, as it imports scipy.

        train, valid, whole = data.train, data.valid, data.whole
        fit = resolve(setup.model["call"])
        needs = next((family.needs for family in FAMILIES if family.fit is fit), ())

        def tokenizer_for(part: Labelled) -> Tokenizer | None:
            return new_tokenizer(setup, part.texts) if "tokenizer" in needs else None

        def fitted(part: Labelled, held: Labelled, **chosen: Any) -> Any:
            offered = {"tokenizer": tokenizer, "seed": setup.seed}
            given = {name: offered[name] for name in needs if name not in setup.model}
            return build(setup.model, train=part, valid=held, **given, **chosen)

        tokenizer = tokenizer_for(train)
        first = fitted(train, valid)
        facts = self.facts(setup, whole or train, first.labels)
        rarities = zip(first.labels, facts.get("rarity", ()), strict=False)
        rare = [label for label, own in rarities if own]
        is_small = rare and len(train) * len(first.labels) <= MOST_FOLDED
        more = is_small and sum(map(set(rare).__contains__, valid.strata.labels)) < ENOUGH_RARE
        trials = []
        for part, held in train.trials(valid, bool(more)):
            model = first if part is train else fitted(part, held, **first.chosen)
            trials.append(
                Trial(self._wrap(model, {}).logits(held.texts), held.targets(model.labels))
            )
        tuned, loss = self.tune(trials, facts)
        model = self._wrap(first, facts := facts | tuned)
        held_out = _figures(model.scores(valid, model.outputs(trials[0].logits)))
        final = first
        if self.refit and whole:
            _log.info("Fitting again, on all %s rows.", f"{len(whole):,}")
            tokenizer = tokenizer_for(whole)
            final = fitted(whole, valid, **first.chosen)
        facts |= {"labels": list(final.labels), "family": type(final).__name__}
        facts |= {"chosen": dict(first.chosen), "held_out": held_out}
        error = {"valid_error": 1 - held_out["accuracy"]} if "accuracy" in held_out else {}
        return Fitted(final, {"valid_loss": loss, **error}, tokenizer, facts)


@dataclasses.dataclass(frozen=True)
class Classification(Supervised):
    metrics: ClassVar = Classifier.metrics
    model_class: ClassVar = Classifier

    relabel: str = ""  # Settles labels that are in doubt: any OLD=NEW, and exact or merge.
    balance: bool = True  # Choose lower thresholds for rare classes, by F1 on validation data.

    def read_file(
        self, data: Source, targets: Source | None, asked: Fields, train: Labelled | None
    ) -> Labelled:
        if train is None:
            return read_labelled(data, *asked, targets, relabel=self.relabel)
        usual = train.classes, train.fields
        return read_labelled(data, *asked, targets, *usual, "", self.relabel, pairs=train.is_paired)

    def facts(self, setup: Setup, train: Labelled, labels: Sequence[str]) -> dict[str, Any]:
        sizes = np.bincount(train.targets(labels) + 1, minlength=len(labels) + 1)[1:]
        rare = rarity(sizes, sizes.mean())
        # The textbooks' models stay as they are.
        is_wanted = self.balance and (setup.is_neural or setup.model.get("balance"))
        return (
            {"rarity": rare.tolist(), "tuned": {"shift": 0.0}} if is_wanted and rare.any() else {}
        )

    def tune(self, trials: Sequence[Trial], facts: Mapping[str, Any]) -> tuple[dict, float]:
        scores = np.concatenate([temper(trial.logits, 1) for trial in trials])
        targets = np.concatenate([trial.targets for trial in trials])
        temperature = calibrated(scores, targets).temperature
        logprobs, first = temper(scores, temperature), trials[0].targets
        loss = -float(logprobs[np.flatnonzero(first >= 0), first[first >= 0]].mean())

        def counts(offsets: np.ndarray) -> np.ndarray:
            guesses = (logprobs + offsets).argmax(1)
            sides = guesses[guesses == targets], np.append(guesses, targets[targets >= 0])
            return np.concatenate([np.bincount(side, minlength=len(offsets)) for side in sides])

        return {"temperature": temperature} | tuned_shift(facts, counts, scores.size), loss

    def own(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        numbered = facts.get("numbered", "text_field" not in facts)
        return {"offsets": offsets_of(facts), "relabel": self.relabel, "numbered": numbered}


def tuned_shift(
    facts: Mapping[str, Any], counts: Callable[[np.ndarray], np.ndarray], scores: int
) -> dict[str, Any]:
    """As a fact. `counts` gives those of `macro_f1` under any offsets, from so many `scores`."""
    if not any(rare := np.array(facts.get("rarity", ()))):
        return {}
    shifts = SHIFTS[:: min(1 + scores // 2_000_000, 4)]
    shift = float(shifts[best_shift(np.stack([counts(shift * rare) for shift in shifts]))])
    _log.info("For the rare labels' thresholds, the held-out rows choose a shift of %g.", shift)
    return {"tuned": {"shift": shift}}


def offsets_of(facts: Mapping[str, Any]) -> tuple[float, ...]:
    shift = facts.get("tuned", {}).get("shift")
    return tuple(shift * own for own in facts["rarity"]) if shift else ()


def contents(model: Any) -> Contents:
    inner: Any = model.model
    facts = {"labels": list(model.labels), "temperature": model.temperature, "paired": model.paired}
    facts |= {"text_field": model.text_field, "label_field": model.label_field}
    facts |= {"rarity": list(model.offsets), "tuned": {"shift": 1.0}} if model.offsets else {}
    facts |= {} if isinstance(model, Classifier) else {"gives": model.gives}
    problems: list[Any] = Supervised.__subclasses__()
    problem = next(each for each in problems if isinstance(model, each.model_class))
    # A model's further fields are settings of its problem, or else facts.
    own = {name: x for name, x in vars(model).items() if name not in Predictor.__annotations__}
    settings = {name: own.pop(name) for name in problem.__dataclass_fields__ if name in own}
    facts |= own
    problem = problem(**settings, too_long=getattr(inner, "too_long", "split"))
    shared = Contents(problem, getattr(inner, "tokenizer", None), {}, facts)
    if hasattr(inner, "save"):
        facts["family"] = type(inner).__name__
        return shared._replace(fitted=inner, fitted_by=_family(type(inner).__name__).fit)
    return shared._replace(data={"context": inner.context}).with_head(inner.network, inner.params)


def _unlabelled(data: FrozenConfigDict, *labelled: Labelled) -> list[str]:
    """The texts of `data.unlabelled`, less blank ones and any that have a label already."""
    fields = data.text_field, labelled[0].text_field if labelled[0].is_paired else ""
    rows = read_unlabelled(located(data.unlabelled), *fields) if data.unlabelled else []
    known, texts = [text for part in labelled for text in part.texts], [row.text for row in rows]
    spelt = one_spelling(texts + known, data.group_copies) if texts else []
    taken = set(spelt[len(texts) :])
    return [t for t, s in zip(texts, spelt, strict=False) if t.strip() and s not in taken]


def _teacher(setup: Setup) -> str:
    name, trust_code = setup.distil.teacher, setup.distil.trust_code
    return open_stored(name, trust_code).digest if name and setup.is_neural else ""


def _fair_teacher(setup: Setup, data: Examples) -> Any:
    """One that was refitted to the student's validation rows would pass their labels on."""
    from lm.problem.teachers import open_teacher

    teacher = open_teacher(setup)
    problem = teacher.problem()
    if teacher.fitted and getattr(problem, "refit", False) and setup.data.group_copies:
        record = RunDirectory(setup.distil.teacher).read(setup.distil.trust_code)
        is_same = all(record["data"].get(k) == data.digests[k] for k in ("train", "valid"))
        if is_same and not record["config"]["data"]["valid"]:
            _log.info("Fitting the teacher again, without the validation rows.")
            return problem.before_refit(Setup.of(from_plain(record["config"])), data, teacher.name)
    return teacher.load()


def _figures(scores: Any) -> dict[str, float]:
    own = {name: x for name, x in vars(scores).items() if isinstance(x, float)}
    return {"examples": scores.examples, **own}


def _model(stored: Stored, too_long: str) -> LabelModel:
    if stored.fitted is None:
        from lm.kinds.classifier.network import load_network

        return load_network(stored, too_long)
    require("family" in stored.facts, f"{stored.fitted} is not part of this run. Remove it.")
    family = _family(stored.facts["family"])
    tokenizer = [stored.tokenizer] if "tokenizer" in family.needs else []
    model: LabelModel = family.model.load(stored.fitted, *tokenizer)
    return model


def _family(name: str) -> "Family":
    from lm.classical.classifiers import FAMILIES

    named = {family.model.__name__: family for family in reversed(FAMILIES)}
    require_choice("family of classifier", name, named)
    return named[name]
