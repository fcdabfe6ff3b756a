"""Runs the commands and snippets of the manual at a small size, and checks what its text names."""

import ast
import contextlib
import pkgutil
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import reference
import surface

import lm
import made_up
from lm.cli.main import COMMANDS
from lm.config.specs import flatten
from lm.experiment import builtin_configs
from lm.saved.stored import is_neural
from lm.ui.flags import config_overrides
from support import ROOT, call_lm

README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# What matches is checked, but not run. Its flags and keys must parse, and its imports resolve.
NOT_RUN = {
    r"hf:|runs/(tuned|summaries)": "It needs a model from the Hub.",
    r"classic_|--config=(shakespeare|ptb|sst3|multi30k|ewt|wnut17)": "It needs a real data set.",
    r"--config=(scaling|mup)": "It takes minutes. tests/experiment/test_scaling.py has its parts.",
    r"--launcher|Jobs\(": "It starts processes, or submits jobs. tests/launch has stand-ins.",
    r"config\.branch=": "It needs a long run. tests/experiment/test_branches.py has a short one.",
    r"^lm data get|^export LM_DATA_DIR|runs/study": "It downloads a data set, or needs that one.",
    r"--dry_run": "Its virtual devices need a new process, which tests/cli/test_train.py starts.",
    r"lm_eval|lm\.harness": "lm-eval downloads its tasks. tests/test_harness.py has local ones.",
    r"launch_slurm\(|^(sudo|kubectl|gcloud) ": "It needs a cluster, or root.",
    r"^(make|pytest|\.ci/|python -m build)": "It installs or tests, as .ci/run does.",
    r"^python (benchmarks|scripts|tests)/": "It measures at full size, or rewrites the repository.",
}
# These run only with `--full`: each compiles for seconds what the test beside it trains anyway.
SLOW = {
    r"finetune:lora": "tests/experiment/test_adaptation.py",
    r"runs/llama": "tests/pretrained/test_export.py",
    r"--config=elmo": "tests/experiment/test_transfer.py",
    r"init=runs/encoder": "tests/experiment/test_transfer.py",
    r"runs/spans|^lm attention": "tests/experiment/test_translation.py",
}
ADDED = {"launch": ["--print"], "sweep": ["--seeds=2"], "report": ["--models=0"]}
# For each network, unless the command sets the key itself.
SMALL = {
    "train.batch_size": 4,
    "train.eval_batches": 1,
    "optimizer.name": "sgd",
}
SMALL_FROM_SCRATCH = {
    "data.context": 16,
    "model.width": 16,
    "model.layers": 0,  # Compiling them is most of the time, and other tests do that.
    "model.dropout": 0,
    "problem.shapes": 1,
    "data.shapes": 1,
}

# But these runs' layers are drawn, exported, adapted, or are the point.
WITH_A_LAYER = r"--workdir=runs/(book|de-en|ema|llama|elmo|portable)\b"


def each_page(test):
    return pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)(test)


def commands(block):
    """Each command's words, with what `echo` pipes into it."""
    for line in re.split(r"\n| && ", block.replace("\\\n", " ")):
        words, piped = shlex.split(line, comments=True), ""
        if words[:1] == ["echo"]:
            piped, words = f"{words[1]}\n", words[3:]
        while words and re.match(r"\w+=", words[0]):  # A variable of the environment.
            words.pop(0)
        if words:
            yield words[: words.index(">")] if ">" in words else words, piped


def parse(command, *arguments):
    """Refuses an unknown flag or key. Gives the config and its overrides, if it has any."""
    flags = surface.command_flags(command)
    rest = flags([command, *arguments], known_only=True)[1:]
    if command == "launch":
        return parse("train", *rest[1:])
    if "config" not in flags:
        assert not [word for word in rest if word.startswith("--")]
        return None, {}
    overrides = config_overrides(flags, rest)
    return lm.load_config(flags.config, overrides | {"init": ""}), overrides


def shrinking_flags(line, config, overrides):
    if not is_neural(config):
        return []
    small = SMALL | ({} if "init" in overrides else SMALL_FROM_SCRATCH)
    small |= {"model.layers": 1} if re.search(WITH_A_LAYER, line) else {}
    keys = {key: small[key] for key in flatten(config) if key in small and key not in line}
    return [f"--config.{key}={value}" for key, value in (keys | {"train.steps": 2}).items()]


def can_run(code, full=False):
    return not any(re.search(pattern, code) for pattern in NOT_RUN | ({} if full else SLOW))


def try_command(words, piped, full=False):
    line = " ".join(words)
    if words[0] == "lm":
        config, overrides = parse(*words[1:])
        if can_run(line, full):
            extra = shrinking_flags(line, config, overrides) if config else []
            call_lm(*words[1:], *extra, *ADDED.get(words[1], ()), input=piped)
    elif can_run(line):
        assert words[0] == "python", f"Add {words[0]} to NOT_RUN, with the reason."
        (script,) = words[1:]
        runpy.run_path(script, run_name="__main__")
    else:
        ours = re.compile(r"(benchmarks|scripts|tests|\.ci)/")
        assert all((ROOT / word).exists() for word in words if ours.match(word))


def try_snippet(code, page):
    tree = ast.parse(code, page.name)
    if not can_run(code):
        imports = (node for node in tree.body if isinstance(node, ast.ImportFrom))
        tree.body = [node for node in imports if node.module != "lm.harness"]  # It needs an extra.
    if any(getattr(node, "name", "") == "get_config" for node in tree.body):
        Path("snippet.py").write_text(code)
        assert lm.load_config("snippet.py")
    else:
        exec(compile(tree, page.name, "exec"), {"__name__": "__main__"})


def try_page(page, folder, full=False):
    with contextlib.chdir(folder):
        for language, block in BLOCK.findall(page.read_text()):
            assert language in ("sh", "python", "text"), f"Say what this block is:\n{block}"
            if language == "python":
                try_snippet(block, page)
            for words, piped in commands(block) if language == "sh" else ():
                try_command(words, piped, full)


@pytest.fixture(scope="module")
def after_readme(tmp_path_factory):
    """Every page may use the made-up files, and the runs that the README trains."""
    folder = tmp_path_factory.mktemp("manual")
    made_up.write_files(folder, 200)
    shutil.copytree(ROOT / "examples", folder / "examples")
    try_page(README, folder)
    return folder


def test_the_readme_ends_in_reports(after_readme):
    assert len(list(after_readme.glob("*.html"))) == README.read_text().count("\nlm report ")


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.stem)
def test_commands_and_snippets_work(page, after_readme, tmp_path, full):
    try_page(page, shutil.copytree(after_readme, tmp_path / "manual"), full)


@pytest.mark.parametrize(
    "line",
    [
        "lm generate --model=hf:a/b --promt=The",
        "lm train --config.init=hf:a/b --config.train.step=1",
        "lm launch slurm --workdir=a --config=texts",
        "python scripts/absent.py",
        "curl localhost",
    ],
)
def test_a_mistake_is_found_even_in_what_does_not_run(line):
    with pytest.raises((AssertionError, lm.errors.UserError)):
        try_command(*next(commands(line)))


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    for file, _, anchor in (target.partition("#") for target in targets if "://" not in target):
        yield (page.parent / file).resolve() if file else page, anchor


def test_links_lead_somewhere_and_the_readme_to_every_page():
    pages = [*PAGES, *reference.FOLDER.iterdir()]
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in pages
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken
    assert set(pages) - {README} <= {target for target, _ in links(README)}


@pytest.fixture(scope="module")
def config_keys():
    configs = (c for name in builtin_configs() for c in surface.variants(name).values())
    return {key for config in configs for key in flatten(config)}


@each_page
def test_the_names_flags_and_keys_in_the_text_exist(page, config_keys):
    spans = re.findall(r"`([^`]+)`", prose(page))
    for span in spans:
        if name := re.match(r"lm(\.(?!harness)\w+)+", span):
            pkgutil.resolve_name(name[0])
        if command := re.match(r"lm (\w+)(.*)", span):
            assert command[1] in COMMANDS
            flags = re.findall(r"--(\w+)(?![\w.])", command[2])
            assert set(flags) <= {"help", *surface.command_flags(command[1])}, span
    known = config_keys | {key.rpartition(".")[0] for key in config_keys}
    sections = "|".join({key.partition(".")[0] for key in known if "." in key})
    named = (re.match(rf"(?:--config\.)?((?:{sections})(\.\w+)+)(=|$)", span) for span in spans)
    files = (".json", ".jsonl", ".model", ".txt", ".py")
    assert {key[1] for key in named if key and not key[1].endswith(files)} <= known


def test_every_public_name_is_in_a_guide():
    guides = [README, *(ROOT / "docs").glob("*.md")]
    code = [block for page in guides for _, block in BLOCK.findall(page.read_text())]
    code += [span for page in guides for span in re.findall(r"`([^`]+)`", prose(page))]
    shown = set(re.findall(r"\w+", " ".join(code)))
    missing = [
        f"{module.__name__}.{name}"
        for module in surface.public_modules()
        for name in module.__all__
        if name not in shown
    ]
    assert not missing, "Show each in a guide, or take it out of `__all__`."


def test_the_reference_is_current():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "Run `make docs`."
