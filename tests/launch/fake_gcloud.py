"""Stands in for `gcloud compute tpus`, with one queued resource, kept in ./cloud.json.

While the resource exists, each `list` moves it on to the next of `states`. `ssh` gives the next of
`answers`, or runs its command here if there is none. `null` in either is a lost connection. A state
may go on with ` by INITIATOR`, or ` with CODE MESSAGE`. `create` fails with the next of `refusals`.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

assert sys.argv[1:3] == ["compute", "tpus"]
verb = sys.argv[4]
assert sys.argv[3] == ("tpu-vm" if verb == "ssh" else "queued-resources")

# The flags of gcloud's reference that the launcher may use.
required = {
    "create": "node-id accelerator-type runtime-version metadata-from-file labels",
    "list": "format",
    "ssh": "worker command",
}
switches = {"create": "spot reserved", "delete": "force async"}
parser = argparse.ArgumentParser(allow_abbrev=False)
if verb != "list":
    parser.add_argument("name")
for flag in ["zone", *required.get(verb, "").split()]:
    parser.add_argument(f"--{flag}", required=True)
for flag in ["quiet", *switches.get(verb, "").split()]:
    parser.add_argument(f"--{flag}", action="store_true")
parser.add_argument("--project")
flags = parser.parse_args(sys.argv[5:])

file = Path("cloud.json")
cloud = json.loads(file.read_text())
cloud["calls"].append(verb)
output = ""
if verb == "create" and cloud["refusals"] and (refusal := cloud["refusals"].pop(0)):
    file.write_text(json.dumps(cloud))
    sys.exit(refusal)
elif verb == "create":
    assert not cloud["resource"]
    script = Path(flags.metadata_from_file.removeprefix("startup-script="))
    Path("startup.sh").write_bytes(script.read_bytes())
    cloud["resource"] = {
        "name": f"projects/p/locations/{flags.zone}/queuedResources/{flags.name}",
        "tpu": {"nodeSpec": [{"node": {"labels": dict([flags.labels.split("=")])}}]},
    }
elif verb == "delete":
    assert cloud["resource"] and flags.force
    cloud["resource"] = None
elif verb == "list" and not cloud["resource"]:
    output = "[]"
elif verb == "list":
    state, _, failure = (cloud["states"].pop(0) or "").partition(" with ")
    state, _, initiator = state.partition(" by ")
    state = state and {"state": state, "stateInitiator": initiator}
    if failure:
        code, message = failure.split(" ", 1)
        state["failedData"] = {"error": {"code": int(code), "message": message}}
    output = json.dumps([cloud["resource"] | {"state": state}]) if state else None
elif cloud["answers"]:
    output = cloud["answers"].pop(0)
else:
    subprocess.run(["bash", "-c", flags.command])
file.write_text(json.dumps(cloud))
if output is None:
    sys.exit("The connection was lost.")
print(output)
