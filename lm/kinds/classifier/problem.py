"""Giving each text a label, with a network or with a model that is fitted in one go."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from ml_collections import FrozenConfigDict

from lm.classical.classifiers import FAMILIES, Family
from lm.config import build
from lm.config.names import resolve
from lm.config.specs import from_plain
from lm.data import Labelled, read_labelled
from lm.data.batches.texts import TOO_LONG
from lm.data.copies import one_spelling
from lm.data.formats.texts import Fields
from lm.data.labelled import read_unlabelled
from lm.errors import require, require_choice
from lm.kinds.classifier.model import Classifier, LabelModel
from lm.metrics.calibration import calibrated, temper
from lm.metrics.classification import ClassificationScores
from lm.problem.bodies import head_for
from lm.problem.corpora import RUNNING_TEXT, located, new_tokenizer, require_data
from lm.problem.protocol import Fitted, Measurement, Plan, Problem, Setup, Splits, Start, Summary
from lm.problem.splits import split
from lm.saved.directory import RunDirectory
from lm.saved.loading import open_stored
from lm.saved.stored import Contents, Stored
from lm.text import Tokenizer

VALID_WORK = 5e12  # The most characters times parameters that a network's closing figures read.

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


@dataclasses.dataclass(frozen=True)
class Classification(Problem):
    metrics: ClassVar = Classifier.metrics

    refit: bool = False  # Fit again with the rows that were held out. Not for a network.
    aim_steps: int = 1000  # With train.epochs=0, a network takes the epochs that come nearest.
    relabel: str = ""  # Settles labels that are in doubt: any OLD=NEW, and exact or merge.
    too_long: str = "split"  # Or "cut": for a text that a network's context cannot hold.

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
        read = functools.partial(read_labelled, relabel=self.relabel)
        fields = data.text_field, data.label_field
        train = read(located(data.train), *fields, located(data.train_targets))
        train.require_classes()
        _log.info("Read %s examples of %d classes.", f"{len(train):,}", len(train.classes))
        # A new encoder learns a vector that marks each text of a pair.
        marks = train.is_paired and not setup.init and setup.model.get("segments") == 0
        more: dict[str, Any] = {"settings": {"model.segments": 2} if marks else {}}
        more["teacher"] = _teacher(setup)
        if not data.valid:
            return split(setup, train, None, Examples, unlabelled=_unlabelled(data, train), **more)
        targets = located(data.valid_targets)
        usual = Fields(train.text_field, train.label_field)
        valid = read(
            located(data.valid), *fields, targets, train.classes, usual, pairs=train.is_paired
        )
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

    def load(self, stored: Stored) -> Classifier:
        facts, is_imported = stored.facts, "text_field" not in stored.facts
        fields = facts.get("text_field", ""), facts.get("label_field", "")
        return Classifier(
            _model(stored, self.too_long),
            facts.get("temperature", 1.0),
            *fields,
            stored.name,
            facts.get("held_out"),
            facts.get("paired", None if is_imported else False),
            self.relabel,
            facts.get("numbered", is_imported),
        )

    def summary(self, model: Classifier, data: Examples) -> Summary:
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

    def measure(self, model: Classifier, data: Examples, valid_bytes: int) -> Measurement:
        # A model that was fitted to the validation rows too has kept its figures from before that.
        scores = (data.valid is not data.fold and model.held_out) or vars(
            model.evaluate(data.valid)
        )
        return Measurement(scores, answers=int(scores["examples"]))

    def before_refit(self, setup: Setup, data: Examples, name: str = "model") -> Classifier:
        """The fitted model as it was before it learned the rows that were held out."""
        fit: Any = dataclasses.replace(self, refit=False)._fit(setup, data)
        return Classifier(fit.model, fit.facts["temperature"], name=name)

    def _fit(self, setup: Setup, data: Examples) -> Fitted:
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
        trials = [
            (first if part is train else fitted(part, held, **first.chosen), held)
            for part, held in train.trials(valid)
        ]
        logprobs = [Classifier(model).logprobs(held.texts) for model, held in trials]
        targets = np.concatenate([held.targets(model.labels) for model, held in trials])
        temperature = calibrated(np.concatenate(logprobs), targets).temperature
        tempered, known = temper(logprobs[0], temperature), valid.targets(first.labels)
        held_out = _figures(Classifier(first).scores(valid, tempered))
        loss = -float(tempered[known >= 0, known[known >= 0]].mean())
        final = first
        if self.refit and whole:
            _log.info("Fitting again, on all %s rows.", f"{len(whole):,}")
            tokenizer = tokenizer_for(whole)
            final = fitted(whole, valid, **first.chosen)
        facts: dict[str, Any] = {"labels": list(final.labels), "family": type(final).__name__}
        facts |= {"temperature": temperature, "chosen": dict(first.chosen), "held_out": held_out}
        row = {"valid_loss": loss, "valid_error": 1 - held_out["accuracy"]}
        return Fitted(final, row, tokenizer, facts)


def contents(model: Classifier) -> Contents:
    inner: Any = model.model
    facts = {"labels": list(model.labels), "temperature": model.temperature}
    facts |= {"paired": model.paired, "numbered": model.numbered}
    facts |= {"text_field": model.text_field, "label_field": model.label_field}
    problem = Classification(relabel=model.relabel, too_long=getattr(inner, "too_long", "split"))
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


def _figures(scores: ClassificationScores) -> dict[str, float]:
    return {name: getattr(scores, name) for name in ("examples", "accuracy", "f1", "ece")}


def _model(stored: Stored, too_long: str) -> LabelModel:
    if stored.fitted is None:
        from lm.kinds.classifier.network import load_network

        return load_network(stored, too_long)
    require("family" in stored.facts, f"{stored.fitted} is not part of this run. Remove it.")
    family = _family(stored.facts["family"])
    tokenizer = [stored.tokenizer] if "tokenizer" in family.needs else []
    model: LabelModel = family.model.load(stored.fitted, *tokenizer)
    return model


def _family(name: str) -> Family:
    named = {family.model.__name__: family for family in reversed(FAMILIES)}
    require_choice("family of classifier", name, named)
    return named[name]
