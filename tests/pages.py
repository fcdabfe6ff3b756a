"""Made-up histories of runs and sweeps, and a reader of the pages about them."""

import dataclasses
import html.parser
import json
import re
from xml.etree import ElementTree

import numpy as np

import lm
from lm.experiment.sweeps.directory import Design, Entry, SweepDirectory
from lm.experiment.sweeps.plan import Variant

HOSTILE = [
    "<script>document.title='pwned'</script>",
    "\"'><img src=x onerror=document.title='pwned'>",
    "</title></svg></style><iframe src=x>",
    "_cost $x^$ {{ 7*7 }} &amp;",
    "猫が座った",
    "שלום עולם",
    "long" * 50,
]


def config_of(steps, seed=0, **keys):
    problem = {"call": "lm.kinds.language_model.LanguageModelling"}
    return {"seed": seed, "problem": problem, "task": {}, "train": {"steps": steps}, **keys}


def write_run(
    path, losses=(), steps=None, events=(), cost=1, tokenizer="t", valid="v", more=None, **keys
):
    """A run that logged `losses`, one for each step, with `more`, and has no checkpoint."""
    path.mkdir(parents=True, exist_ok=True)
    record = {"format": 1, "config": config_of(steps or len(losses), **keys), "facts": {}}
    record |= {"data": {"valid": valid}, "tokenizer": tokenizer, "first_steps": 1}
    (path / "config.json").write_text(json.dumps(record))
    rows = [
        {"step": step, "loss": loss, "grad_norm": loss, "tokens": 8 * step}
        | {"flops": 1000 * cost * step, "tokens_per_second": 4.0}
        | ({"valid_loss": loss} if step % max(len(losses) // 5, 1) == 0 else {})
        | (more or {})
        for step, loss in enumerate(np.asarray(losses).tolist(), 1)
    ]
    for name, lines in {"metrics": rows, "events": events}.items():
        (path / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def write_sweep(path, variants, rows=20):
    """`variants` gives each name's seeds: a final figure, or else a status."""
    directory, entries = SweepDirectory(path), []
    for place, (name, ends) in enumerate(variants.items()):
        settings = {"model.width": str(place)}
        entries.append(Entry(Variant(name, settings, []), 0, config_of(rows), {}))
        for seed, end in enumerate(ends):
            outcome = directory.outcome(settings, seed)
            if isinstance(end, float):
                losses, curve = end + 3 / np.arange(1, rows + 1), [[1, end], [64, end + place]]
                changes = {"figures": {"bits_per_byte": end}, "curves": {"loss by length": curve}}
                changes["status"] = "finished"
            else:
                losses = 4.0 ** np.arange(1, 9) if end == "diverged" else []
                changes = {"status": end, "error": f"Why {name} {end}."}
            if end != "waiting":
                directory.record(settings, dataclasses.replace(outcome, **changes))
            if len(losses):
                write_run(path / outcome.workdir, losses, rows, seed=seed, model={"width": place})
    directory.write(Design("bits_per_byte", {"bits_per_byte": "lower"}, len(ends), 100, entries))
    return path


class Page(html.parser.HTMLParser):
    """The report about `directories`, as a tree. It fails on tags that do not nest."""

    def __init__(self, output, directories, **settings):
        super().__init__()
        lm.report(directories, output, **settings)
        self.path, self._builder = output, ElementTree.TreeBuilder()
        self.feed(output.read_text("utf-8"))
        self.root = self._builder.close()
        self.text = text_of(self.root.find("body"))

    def handle_starttag(self, tag, attributes):
        self._builder.start(tag, {name: value or "" for name, value in attributes})
        if tag in ("meta", "link", "input", "wbr"):
            self._builder.end(tag)

    def handle_endtag(self, tag):
        assert self._builder.end(tag).tag == tag

    def handle_data(self, data):
        self._builder.data(data)

    def all(self, style, within=None):
        elements = (self.root if within is None else within).iter()
        return [each for each in elements if style in each.get("class", "").split()]

    def texts(self, style):
        return list(map(text_of, self.all(style)))

    @property
    def headline(self):
        return text_of(self.root.find(".//h1"))

    @property
    def titles(self):
        return list(map(text_of, self.root.iter("h3")))

    def panel(self, title):
        return next(f for f in self.root.iter("figure") if text_of(f.find(".//h3")) == title)

    def table(self, title):
        return [list(map(text_of, row)) for row in self.panel(title).iter("tr")]

    def chart(self, title, axis="step"):
        return self.all(f"by-{axis}", self.panel(title))[0]

    def lines(self, title, axis="step"):
        """Each line's `path` and any `band`, as a reader would read them off the linear axes."""
        chart, lines = self.chart(title, axis), {}
        for group in chart.iter("g"):
            for path in group.iter("path"):
                if path.get("class") != "dots":
                    x, y = np.array(path.get("d")[1:].split(), float).reshape(-1, 2).T / 10
                    points = np.stack([read_off(chart, "x", x), read_off(chart, "y", y)], 1)
                    name = text_of(group.find("title"))
                    lines.setdefault(name, {})[path.get("class", "path")] = points
        return lines


def read_off(chart, axis, percents):
    ticks = [t for t in chart.iter("text") if t.get("dy") == {"x": "17", "y": "4"}[axis]]
    values = [float(t.text.replace("k", "e3").replace("M", "e6")) for t in ticks]
    return np.polyval(np.polyfit([float(t.get(axis)[:-1]) for t in ticks], values, 1), percents)


def text_of(element):
    return re.sub(r"\s+", " ", "".join(element.itertext())).strip()
