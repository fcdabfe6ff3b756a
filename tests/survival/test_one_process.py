import random
import shutil
import signal
import sys
import time
from pathlib import Path

import toy
from lm.training import Checkpoints, read_rows
from support import LM, call_lm

POISONED = [sys.executable, Path(__file__).with_name("poisoned.py")]


def assert_identical(workdir, expected):
    step = Checkpoints(expected).steps()[-1]
    arrays = [Checkpoints(path).manifest(step)["arrays"] for path in (workdir, expected)]
    assert arrays[0] == arrays[1]  # The checksums of the weights and of the optimizer's state.
    assert toy.bits(Checkpoints(workdir).best_params()) == toy.bits(
        Checkpoints(expected).best_params()
    )
    assert toy.metrics(workdir) == toy.metrics(expected)


def test_kills_at_random_moments_change_nothing(runs, tmp_path, full):
    kills, rng, workdir = 20 if full else 3, random.Random(0), tmp_path / "killed"
    settings = {"train__steps": 100 * kills, "train__checkpoint_every": 20}
    runs.finish(runs.start(tmp_path / "whole", **settings))
    log, in_saves = workdir / "metrics.jsonl", 0
    for kill in range(kills):
        before = len(read_rows(log))
        process = runs.start(workdir, **settings)
        if kill % 5 == 4:  # While it starts, resumes or compiles.
            time.sleep(rng.uniform(1, 5))
        else:
            runs.wait_for_step(process, workdir, before + rng.randrange(1, 40))
            if kill % 2 == 0:
                assert runs.wait_until(process, lambda: any(workdir.glob("checkpoints/*.pending")))
                time.sleep(rng.uniform(0, 0.03))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        in_saves += kill % 5 != 4 and any(workdir.glob("checkpoints/*.pending"))
    print(f"{in_saves} of {kills} kills fell during a save or a deletion")
    assert in_saves
    assert "damaged" not in runs.finish(runs.start(workdir, **settings))
    assert_identical(workdir, tmp_path / "whole")


def test_signals_save_and_stop_and_the_lock_dies_with_its_owner(runs, unbroken, tmp_path):
    for number, status, step in [(signal.SIGTERM, 75, 10), (signal.SIGINT, 130, 110)]:
        process = runs.start(tmp_path)
        runs.wait_for_step(process, tmp_path, step)
        if number == signal.SIGTERM:
            process.send_signal(signal.SIGSTOP)
            assert "another run is using it" in runs.finish(runs.start(tmp_path), status=2)
            process.send_signal(signal.SIGCONT)
        process.send_signal(number)
        runs.finish(process, status=status)
        assert Checkpoints(tmp_path).steps()[-1] == toy.metrics(tmp_path)[-1]["step"] < 300
    runs.finish(runs.start(tmp_path))
    assert_identical(tmp_path, unbroken)


def test_a_disk_that_takes_no_more_leaves_the_last_checkpoint_whole(runs, unbroken, tmp_path):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    command = [*LM, "train", *runs.flags(workdir, train__steps=301, train__log_every=500)]
    (workdir / "metrics.jsonl").unlink()  # So that the checkpoint is the first large file.
    limited = ["bash", "-c", 'ulimit -f 8; JAX_ENABLE_COMPILATION_CACHE=0 exec "$@"', "-", *command]
    printed = runs.finish(runs.spawn(limited), status=2)
    assert "Could not save step 301" in printed
    assert "disk is full" in printed
    assert Checkpoints(workdir).best_params()[0] == Checkpoints(workdir).steps()[-1] == 300
    runs.finish(runs.spawn(command))
    assert Checkpoints(workdir).steps()[-1] == 301


def test_commands_fall_back_from_damage_and_exit_2_when_nothing_is_left(runs, unbroken, tmp_path):
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    *older, newest = (workdir / f"checkpoints/{step}" for step in Checkpoints(workdir).steps())
    toy.flip_bit(toy.array_file(newest), 12_345)
    assert "damaged" in runs.finish(runs.start(workdir))
    assert_identical(workdir, unbroken)
    assert newest.with_suffix(".damaged").exists()
    for checkpoint in (*older, newest):
        toy.array_file(checkpoint).unlink()
    assert "damaged" in call_lm("generate", f"--model={workdir}", status=2).stderr


def test_a_kill_during_a_rollback_loses_nothing(runs, tmp_path, full):
    def poisoned(name, kill_at):
        return runs.spawn([*POISONED, tmp_path / name, kill_at])

    printed = runs.finish(poisoned("whole", 0))
    changes = int(printed.split()[-1])
    assert changes > 10
    for kill_at in range(1, changes + 1, 1 if full else changes // 2 + 1):
        assert poisoned(str(kill_at), kill_at).wait(300) == -signal.SIGKILL
        runs.finish(poisoned(str(kill_at), 0))
        assert_identical(tmp_path / str(kill_at), tmp_path / "whole")
        assert toy.events(tmp_path / str(kill_at), "rollback") == toy.events(
            tmp_path / "whole", "rollback"
        )
    assert len(toy.events(tmp_path / "whole", "rollback")) == 1


def test_an_unreachable_coordinator_times_out_with_its_address(runs, tmp_path):
    address = f"127.0.0.1:{runs.free_port()}"
    flags = [f"--coordinator={address}", "--num_processes=2", "--process_id=1"]
    process = runs.start(tmp_path / "run", *flags, "--connect_timeout=1")
    assert address in runs.finish(process, status=2)
    assert not (tmp_path / "run").exists()


def test_peers_that_have_met_before_are_worth_another_try(runs, unbroken):
    flags = [f"--coordinator=127.0.0.1:{runs.free_port()}", "--num_processes=2", "--process_id=1"]
    process = runs.start(unbroken, *flags, "--connect_timeout=1")
    assert "did not all meet" in runs.finish(process, status=1)
