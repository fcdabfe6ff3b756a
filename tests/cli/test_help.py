import re

import pytest
import surface

from lm.cli.main import COMMANDS
from support import call_lm


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_every_flag(command):
    shown = re.findall(r"^  --(\w+)", call_lm(command, "--help").stdout, re.MULTILINE)
    assert set(shown) == set(surface.command_flags(command))


def test_help_groups_the_flags_by_what_they_are_for():
    groups = call_lm("eval", "--help").stdout.split("\n\n")
    (translator,) = [group for group in groups if group.startswith("For a translator:")]
    assert "--beams" in translator and "--model" not in translator
    assert re.search(r"Decoding:\n(  .*\n)*  --temperature", call_lm("generate", "--help").stdout)
