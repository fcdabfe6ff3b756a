import errno
import json
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import toy
from lm.errors import UserError
from lm.training import Checkpoints, MeshShape, manifest, processes
from lm.training.checkpoints import checksums
from lm.training.manifest import Damaged
from lm.training.sharding import make_mesh


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    return workdir, toy.fit(workdir, keep=3).state


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def abstract(state):
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int32, jnp.bool_])
def test_a_checksum_ignores_the_place_but_not_the_order(dtype, monkeypatch):
    monkeypatch.setattr("lm.training.checkpoints._FEW", 0)  # Or both would be summed on the host.
    x = np.asarray(jnp.asarray(np.random.default_rng(0).integers(3, size=(8, 6)), dtype))
    sharding = NamedSharding(make_mesh(MeshShape(2, 2), 4), PartitionSpec("data", "fsdp"))
    assert checksums({"x": x}) == checksums({"x": jax.device_put(x, sharding)})
    assert checksums({"x": x}) != checksums({"x": x[::-1].copy()})


def test_an_arrays_own_checksum_catches_a_flipped_bit_20_times_of_20(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "verify_files", lambda *_: None)  # As for very large files.
    rng, store = np.random.default_rng(0), Checkpoints(tmp_path)
    weights = rng.standard_normal((64, 64), np.float32)
    state = {"params": {"kernel": jnp.asarray(weights)}}
    store.save(1, state, lambda: None, valid_loss=None)
    store.wait()
    np.testing.assert_array_equal(store.best_params()[1]["kernel"], weights)
    path = toy.array_file(tmp_path / "checkpoints/1")
    content = path.read_bytes()
    for bit in rng.integers(8 * weights.nbytes, size=20):
        toy.flip_bit(path, 8 * content.index(weights.tobytes()) + bit)
        with pytest.raises(Damaged, match="params/kernel does not match its checksum"):
            store.restore(1, abstract(state))
        with pytest.raises(UserError, match="damaged"):
            store.best_params()
        path.write_bytes(content)


@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_harm_to_any_file_is_caught(run, finished, harm):
    files = [path for path in (run / "checkpoints/40").rglob("*") if path.is_file()]
    assert len(files) > 5
    for path in files:
        content = path.read_bytes()
        if harm == "flip":
            toy.flip_bit(path, 8 * (len(content) // 2))
        elif harm == "cut":
            path.write_bytes(content[: len(content) // 2])
        else:
            path.unlink()
        with pytest.raises(Damaged):
            Checkpoints(run).restore(40, abstract(finished[1]))
        path.write_bytes(content)


def test_a_damaged_checkpoint_is_set_aside_and_the_run_falls_back(run, finished, caplog):
    toy.array_file(run / "checkpoints/40").unlink()
    assert toy.bits(toy.fit(run, keep=3).state) == toy.bits(finished[1])
    assert toy.metrics(run) == toy.metrics(finished[0])
    assert (run / "checkpoints/40.damaged/manifest.json").exists()
    assert toy.events(run, "damaged") == [{"event": "damaged", "step": 40, "to": 30}]
    assert "is damaged" in caplog.text


def test_no_process_reads_files_that_the_leader_finds_damaged(run, finished, monkeypatch):
    monkeypatch.setattr(processes, "is_leader", lambda: False)
    monkeypatch.setattr(processes, "exchange", lambda own: ["a file is missing", own])
    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", lambda *_, **__: pytest.fail())
    with pytest.raises(Damaged, match="a file is missing"):
        Checkpoints(run).restore(40, abstract(finished[1]))


def test_with_no_good_checkpoint_left_nothing_is_changed(run):
    for checkpoint in (run / "checkpoints").iterdir():
        toy.array_file(checkpoint).write_bytes(b"")
    before = {p: p.read_bytes() for p in run.rglob("*") if p.is_file()}
    for attempt in (lambda: toy.fit(run), Checkpoints(run).best_params):
        with pytest.raises(UserError, match=r"Every checkpoint .* is damaged"):
            attempt()
    assert {p: p.read_bytes() for p in run.rglob("*") if p.is_file()} == before


def test_a_checkpoint_that_was_being_written_does_not_count(run, finished):
    (run / "checkpoints/40/manifest.json").unlink()
    (run / "checkpoints/40.pending").touch()
    assert toy.bits(toy.fit(run, keep=3).state) == toy.bits(finished[1])
    assert sorted(p.name for p in (run / "checkpoints").iterdir()) == ["20", "30", "40"]


def test_a_newer_format_is_not_taken_for_damage(run):
    path = run / "checkpoints/40/manifest.json"
    newer = Checkpoints(run).manifest(40) | {"format": 99}
    path.write_text(json.dumps(newer | {"sha256": manifest._signature(newer)}))
    with pytest.raises(UserError, match="newer format"):
        toy.fit(run)
    assert path.exists()


def test_another_type_is_refused_and_not_cast(run, finished):
    target = abstract(finished[1])
    target.params["bias"] = target.params["bias"].update(dtype=jnp.bfloat16)
    with pytest.raises(UserError, match=r"params/bias is .*float32.* there"):
        Checkpoints(run).restore(40, target)


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "error", [MemoryError(), TypeError("ours"), OSError(errno.EIO, "I/O"), ValueError("DATA_LOSS")]
)
def test_a_failure_to_read_whole_files_is_no_damage(run, monkeypatch, error):
    restore, before = ocp.PyTreeCheckpointHandler.restore, contents(run)

    def fail_on_the_newest(self, directory, **given):
        if directory.parent.name == "40":
            raise error
        return restore(self, directory, **given)

    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", fail_on_the_newest)
    for attempt in (lambda: toy.fit(run), lambda: Checkpoints(run).params(40)):
        with pytest.raises(type(error)):
            attempt()
    assert contents(run) == before


@pytest.mark.parametrize("name", ["checkpoints", "_METADATA", "metrics.jsonl"])
def test_a_disk_that_does_not_answer_is_not_taken_for_an_empty_one(run, monkeypatch, name):
    stat, before = os.stat, contents(run)

    def stale(path, **given):
        if str(path).endswith(name):
            raise OSError(errno.ESTALE, "Stale file handle", path)
        return stat(path, **given)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Stale"):
        patch.setattr(os, "stat", stale)
        toy.fit(run, keep=3)
    assert contents(run) == before


def test_damage_to_the_index_in_a_file_too_large_to_hash_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "_HASHED_BYTES", 0)
    store, state = Checkpoints(tmp_path), {"params": {"kernel": jnp.ones(4)}}
    store.save(1, state, lambda: None, valid_loss=None)
    store.wait()
    for path in (tmp_path / "checkpoints/1/arrays/d").iterdir():
        toy.flip_bit(path, 8 * (path.stat().st_size // 2))
    with pytest.raises(Damaged, match="cannot be read"):
        store.restore(1, abstract(state))


def only_bias(name):
    return name == "bias"


@pytest.fixture(scope="module")
def with_frozen(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("frozen")
    return workdir, toy.fit(workdir, keep=3, trainable=only_bias).state


def test_frozen_weights_are_stored_once_and_load_with_each_step(with_frozen):
    workdir, state = with_frozen
    kernel = np.asarray(state.params["kernel"])
    holders = [p for p in workdir.rglob("_METADATA") if "kernel" in p.read_text()]
    assert {path.relative_to(workdir).parts[1][:7] for path in holders} == {"frozen-"}
    assert len(list(workdir.glob("checkpoints/frozen-*"))) == 1
    for step in (20, 30, 40):
        np.testing.assert_array_equal(Checkpoints(workdir).params(step)["kernel"], kernel)
    assert toy.bits(Checkpoints(workdir).restore(40, abstract(state))) == toy.bits(state)


@pytest.mark.parametrize("pending", [True, False])
def test_frozen_weights_that_a_kill_left_behind_are_written_again(with_frozen, tmp_path, pending):
    [folder] = with_frozen[0].glob("checkpoints/frozen-*")
    left = shutil.copytree(folder, tmp_path / "checkpoints" / folder.name)
    toy.array_file(left).write_bytes(b"")
    if pending:
        left.with_name(f"{left.name}.pending").touch()
    toy.fit(tmp_path, keep=3, trainable=only_bias, stop_at=12)
    written = (left / "manifest.json").stat().st_mtime_ns
    assert toy.bits(toy.fit(tmp_path, keep=3, trainable=only_bias).state) == toy.bits(
        with_frozen[1]
    )
    assert (left / "manifest.json").stat().st_mtime_ns == written


def test_damage_to_frozen_weights_is_named_and_changes_nothing(with_frozen, tmp_path, caplog):
    run = shutil.copytree(with_frozen[0], tmp_path / "run")
    [folder] = run.glob("checkpoints/frozen-*")
    toy.flip_bit(toy.array_file(folder), 8 * 1000)
    before = contents(run)
    for attempt in (lambda: toy.fit(run, trainable=only_bias), Checkpoints(run).best_params):
        with pytest.raises(UserError, match=f"If the damage is in {folder.name}, copy"):
            attempt()
    assert contents(run) == before and "in its frozen weights" in caplog.text
    shutil.rmtree(folder)
    toy.fit(tmp_path / "new", steps=1, trainable=only_bias)
    shutil.copytree(tmp_path / "new/checkpoints" / folder.name, folder)
    assert Checkpoints(run).best_params()[0] == Checkpoints(with_frozen[0]).ranked()[0]
