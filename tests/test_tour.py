"""The tour's notebook at a tiny size, and training in a notebook, in a real kernel."""

import nbclient
import nbformat

from support import ROOT, TINY, made_up_prose, user_environment

INTERRUPTED = f"""
import signal

def interrupt(row):
    if row["step"] == 5:
        signal.raise_signal(signal.SIGINT)

config = lm.load_config("text", {TINY} | {{"data.train": "book.txt"}})
lm.train(config, "runs/stopped", [interrupt])
"""


def test_the_tour_runs_and_an_interrupted_cell_loses_nothing(tmp_path):
    (tmp_path / "book.txt").write_text(made_up_prose(100))
    notebook = nbformat.read(ROOT / "docs/tour.ipynb", 4)
    tour = [cell for cell in notebook.cells if cell.cell_type == "code"]
    stopped = nbformat.v4.new_code_cell(INTERRUPTED, metadata={"tags": ["raises-exception"]})
    resumed = nbformat.v4.new_code_cell('lm.train(config, "runs/stopped").step')
    notebook.cells += [stopped, resumed]
    client = nbclient.NotebookClient(notebook, timeout=900)
    client.execute(cwd=tmp_path, env=user_environment(LM_TOUR_TINY=1))

    def shown(cell, form="text/html"):
        return "".join(output.get("data", {}).get(form, "") for output in cell.outputs)

    assert '<progress value="2" max="2">' in shown(tour[2]) and "<table" in shown(tour[3])
    assert stopped.outputs[-1].ename == "KeyboardInterrupt"
    assert shown(resumed, "text/plain").endswith("20")
    rows = (tmp_path / "runs/stopped/metrics.jsonl").read_text().splitlines()
    assert len(rows) == 20
