"""What to tell the user when a command raises, and the status to exit with."""

import errno
import re

from lm.errors import EXIT_DIVERGED, EXIT_USER_ERROR, Diverged, Unavailable, UserError
from lm.storage import LASTING, is_outage, is_refusal


def explain(error: Exception) -> tuple[str, int]:
    """Launchers try again after status 1, and never after 2 or 3.

    There is no message for what is a fault of the code, which needs its traceback.
    """
    if isinstance(error, Diverged):
        return str(error), EXIT_DIVERGED
    if message := _curable(error):
        return message, EXIT_USER_ERROR
    if isinstance(error, Unavailable):
        return str(error), 1
    if is_outage(error):
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        return f"Storage or the network failed ({cause}). Run the command again.", 1
    # XLA's errors have no types of their own, only their text.
    if "Gloo" in str(error) or "NCCL" in str(error):
        return f"Lost touch with another process; see its log. ({str(error).splitlines()[0]})", 1
    return "", 1


def _curable(error: Exception) -> str:
    """The cause and the remedy, if the user has one."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full ({error}). Free some space and run the command again."
    if isinstance(error, OSError) and error.filename and error.errno in LASTING:
        return f"Cannot use {error.filename}: {error.strerror}. Choose another path."
    if is_refusal(error):
        cause = " ".join(str(error).split())
        return f"The bucket refused access ({cause}). Check its name and your credentials."
    if isinstance(error, MemoryError) or (
        isinstance(error, OSError) and error.errno == errno.ENOMEM
    ):
        return "This machine ran out of memory. Use less data, or a smaller model or model.order."
    # Once a step is under way, XLA no longer calls this RESOURCE_EXHAUSTED.
    if re.search("out of memory|RESOURCE_EXHAUSTED.*memory", str(error), re.IGNORECASE):
        return (
            "A device ran out of memory. To train, raise train.microbatches or mesh.fsdp, set "
            "model.remat, or shorten data.context; `lm train --dry_run` shows the need. To use a "
            "model, lower --context, --batch_size or --beams, or quantize it."
        )
    return ""
