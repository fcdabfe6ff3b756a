import numpy as np
import pytest

import toy
from lm.errors import Diverged
from lm.saved.record import read_record
from lm.training import RecoveryPolicy
from pages import write_run

# The toy's step has two products of [16, 32] and [32, 32]: forward, and the kernel's gradient.
TOKENS, FLOPS = 16, 2 * 2 * 16 * 32 * 32


def test_the_totals_are_exact_across_a_resume_and_a_rollback(tmp_path):
    write_run(tmp_path, steps=40)
    settings = {"data": toy.Points(poison=dict.fromkeys(range(25, 35), np.nan)), "log_every": 4}
    toy.fit(tmp_path, stop_at=4, **settings)
    assert read_record(tmp_path).status == "unfinished"
    toy.fit(tmp_path, **settings)
    record = read_record(tmp_path)
    assert (record.status, len(record.events_of("rollback"))) == ("finished", 1)
    assert record.column("tokens").tolist() == (TOKENS * record.column("step")).tolist()
    assert record.column("flops").tolist() == (FLOPS * record.column("step")).tolist()
    assert record.spent[:2] == (40 * TOKENS, 40 * FLOPS)


def test_a_run_is_diverged_until_it_is_taken_up_again(tmp_path):
    write_run(tmp_path, steps=40)
    hopeless = toy.Points(poison=dict.fromkeys(range(15, 1000), np.nan))
    with pytest.raises(Diverged):
        toy.fit(tmp_path, data=hopeless, recovery=RecoveryPolicy(max_rollbacks=0))
    record = read_record(tmp_path)
    assert (record.status, record.events_of("diverged")[0]["step"]) == ("diverged", 16)
    toy.fit(tmp_path)
    assert read_record(tmp_path).status == "finished"


def test_a_run_that_ends_with_no_finite_loss_is_diverged(tmp_path):
    assert read_record(write_run(tmp_path, [2.0, None])).status == "diverged"
    assert read_record(write_run(tmp_path, [2.0, None], steps=9)).status == "unfinished"


def test_a_last_line_that_is_cut_anywhere_is_left_out(tmp_path):
    log = write_run(tmp_path, [3.0, 2.0, 1.0]) / "metrics.jsonl"
    whole = log.read_bytes()
    for end in range(whole.rindex(b"{"), len(whole) - 1):
        log.write_bytes(whole[:end] + b"\0" * (end % 2))
        record = read_record(tmp_path)
        assert (record.status, record.spent) == ("unfinished", (16, 2000, 16 / 4.0))
