"""Write one HTML page about runs and sweeps. It works offline, and they may still be going.

usage: lm report DIR ... --output=FILE
"""

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.experiment.reports.page import MODELS, report
from lm.ui.flags import define_json, define_trust, positional
from lm.ui.output import print_json, print_text

TAKES_ARGUMENTS = True


def define(flags: FlagValues) -> None:
    flags.set_gnu_getopt()  # Go on reading flags after the directories.
    text = "A new file, or an earlier report to replace."
    absl_flags.DEFINE_string("output", "report.html", text, flag_values=flags)
    text = "The most models to load, for samples, errors and maps. 0 is quickest."
    absl_flags.DEFINE_integer("models", MODELS, text, lower_bound=0, flag_values=flags)
    define_trust(flags)
    define_json(flags)


def run(flags: FlagValues, arguments: list[str]) -> None:
    report(positional(flags, arguments), flags.output, flags.models, flags.trust_code)
    print_json({"output": flags.output}) if flags.json else print_text(f"Wrote {flags.output}.")
