"""`lm doctor`."""

import logging

from absl.flags import FlagValues

from lm.ui import output
from lm.ui.flags import define, define_json

_log = logging.getLogger(__name__)


def define_doctor(flags: FlagValues) -> None:
    define(flags, "workdir", ".", "Where runs will be written.")
    define_json(flags)


def run_doctor(flags: FlagValues) -> None:
    """Shows this machine's devices, versions, attention kernel and free disk, and what is wrong."""
    from lm.experiment.machine import examine

    found = examine(flags.workdir)
    for warning in found["warnings"]:
        _log.warning("%s", warning)
    if flags.json:
        output.print_json(found)
        return
    output.print_table(
        [
            ("devices", ", ".join(f"{n} x {kind}" for kind, n in found["devices"].items())),
            ("default precision", found["dtype"]),
            ("attention kernel", found["attention_kernel"]),
            *found["versions"].items(),
            *(
                ("free disk", f"{n / 1e9:,.1f} GB at {p}")
                for p, n in found["free_disk_bytes"].items()
            ),
        ]
    )
