"""Stands in for `python -m lm train`: records how it was called, then follows a plan.

`--plan=1,hang/0,0` has one entry for each attempt, with one action for each process; the last
entry repeats. An action is an exit status, `abort`, `hang` (deaf to signals) or `train` (until a
signal, then saving for a moment). With a `+` before it, a new checkpoint is left first.
`--record=DIR` gets `ATTEMPT-PROCESS.json`, and `.signals`.
"""

import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

flags = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
record = Path(flags["--record"])
process = int(flags.get("--process_id", os.environ.get("SLURM_PROCID", 0)))
attempt = len(list(record.glob(f"*-{process}.json")))
plan = flags.get("--plan", "0").split("/")
actions = plan[min(attempt, len(plan) - 1)].split(",")
action = actions[process % len(actions)]
if action.startswith("+"):
    action = action[1:]
    Path(flags["--workdir"], "checkpoints", str(attempt + 1)).mkdir(parents=True, exist_ok=True)
file = record / f"{attempt}-{process}"

signals = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: signals.append(number))
seen = {
    "argv": sys.argv[1:],
    "pid": os.getpid(),
    "env": {k: v for k, v in os.environ.items() if k.startswith(("JAX_", "LM_"))},
}
file.write_text(json.dumps(seen))
file.rename(file.with_suffix(".json"))

give_up = time.monotonic() + 300
while time.monotonic() < give_up and (
    len(list(record.glob(f"{attempt}-*.json"))) < len(actions)  # Like jax, wait for the peers.
    or action == "hang"
    or (action == "train" and not signals)
):
    time.sleep(0.01)
if action == "train":
    time.sleep(float(flags.get("--saving", 0.3)))
    file.with_suffix(".signals").write_text(json.dumps(signals))
    sys.exit(130 if signal.SIGINT in signals else 75)
if action == "abort":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.abort()
print(f"Process {process} exits with {action}.", file=sys.stderr)
sys.exit(int(action))
