"""lm data: list the named data sets. lm data get NAME ...: fetch them into $LM_DATA_DIR."""

from typing import Any

from absl import flags as absl_flags
from absl.flags import FlagValues

from lm.data import DATA_SETS, fetch_data_set
from lm.data.download import DataSet, data_dir, is_fetched
from lm.errors import require, require_choice
from lm.ui.flags import define_json, positional
from lm.ui.output import print_json

TAKES_ARGUMENTS = True


def define(flags: FlagValues) -> None:
    text = "The address of a copy of a data folder, to fetch from in place of the origin."
    absl_flags.DEFINE_string("mirror", "", text, flag_values=flags)
    define_json(flags)


def run(flags: FlagValues, arguments: list[str]) -> None:
    action, *names = positional(flags, arguments) or ["list"]
    require(action not in DATA_SETS, f"To fetch {action}, run: lm data get {action}")
    require_choice("action", action, ("list", "get"))
    require(names or action == "list", f"Name a data set to get: {', '.join(DATA_SETS)}.")
    for name in names:
        require_choice("data set", name, DATA_SETS)
    if action == "get":
        for name in names:
            fetch_data_set(name, flags.mirror)
    entries = [_describe(DATA_SETS[name]) for name in names or DATA_SETS]
    if flags.json:
        print_json({"directory": str(data_dir()), "data_sets": entries})
        return
    print("\n".join(map(_paragraph, entries)), end="")
    if action == "list":
        print(f"\n`lm data get NAME` fetches one into {data_dir()}.")


def _describe(data_set: DataSet) -> dict[str, Any]:
    return {
        "name": data_set.name,
        "about": data_set.about,
        "credit": data_set.credit,
        "licence": data_set.licence,
        "directory": str(data_dir() / data_set.name),
        "fetched": is_fetched(data_set),
        "files": [
            {"name": f.name, "bytes": f.size, "sha256": f.sha256, "url": data_set.url(f)}
            for f in data_set.files
        ],
    }


def _paragraph(entry: dict[str, Any]) -> str:
    megabytes = sum(file["bytes"] for file in entry["files"]) / 1e6
    place = f"in {entry['directory']}" if entry["fetched"] else "not fetched"
    return (
        f"{entry['name']} ({megabytes:.1f} MB, {place})\n  {entry['about']}\n"
        f"  Credit: {entry['credit']}\n  Licence: {entry['licence']}\n"
    )
