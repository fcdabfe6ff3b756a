"""`scripts/check_float64.py`, on a tiny model."""

import pytest
from tiny_models import write_model

from lm.saved.loading import open_stored


@pytest.mark.peer
def test_in_float64_the_libraries_agree_beyond_what_float32_can_hold(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    import check_float64

    monkeypatch.setattr(check_float64, "TEXT", "the old")
    folder = write_model(tmp_path, "neox")
    [row] = check_float64.compare(open_stored(folder), str(folder))
    assert row["in_float64"] < row["in_float32"] / 20
