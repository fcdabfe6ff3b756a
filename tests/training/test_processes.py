import socket

import jax
import pytest
from jax._src import compilation_cache, compiler, distributed
from jax._src.clusters import ClusterEnv

from lm import xla
from lm.errors import Unavailable, UserError
from lm.training import processes


@pytest.fixture
def calls(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **given: calls.append(given))
    monkeypatch.setattr(processes, "import_extra", lambda *_: None)
    return calls


@pytest.mark.parametrize(
    ("cluster", "detector"),
    [("slurm", "SlurmCluster"), ("tpu", "GceTpuCluster"), ("k8s", "K8sCluster")],
)
def test_a_cluster_selects_its_own_detector_alone(calls, cluster, detector):
    processes.join(cluster=cluster)
    method = calls[0]["cluster_detection_method"]
    assert next(c for c in ClusterEnv._cluster_types if c.name == method).__name__ == detector


def test_nothing_is_detected_unless_asked(calls):
    processes.join()
    assert not calls
    processes.join("head.invalid:1234", 2, 1)
    assert calls[0]["cluster_detection_method"] == "deactivate"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (("head:1", None, 0), "together"),
        (("head", 2, 1), "HOST:PORT"),
        (("head:1", 2, -1), "out of range"),
        ((None, None, None, "slrum"), "Did you mean slurm"),
    ],
)
def test_bad_flags_are_refused(calls, given, message):
    with pytest.raises(UserError, match=message):
        processes.join(*given)


def test_a_short_stall_is_not_taken_for_a_death(calls):
    processes.join(cluster="slurm")
    assert calls[0]["heartbeat_timeout_seconds"] >= 100


@pytest.mark.parametrize(("has_begun", "failure"), [(False, UserError), (True, Unavailable)])
def test_what_has_worked_before_may_work_again(monkeypatch, has_begun, failure):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(jax.distributed, "initialize", fail)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(failure, match="listen"):
        processes.join(f"127.0.0.1:{taken.getsockname()[1]}", 2, 0, has_begun=lambda: has_begun)
    error = RuntimeError("Failed to recognize coordinator address")
    with pytest.raises(failure, match="Could not join"):
        processes.join(cluster="tpu", has_begun=lambda: has_begun)
    error = KeyError("SLURM_STEP_NODELIST")
    with pytest.raises(UserError, match="Could not join"):
        processes.join(cluster="slurm", has_begun=lambda: has_begun)


@pytest.mark.parametrize(
    ("platform", "count", "cached"), [("gpu", 2, False), ("gpu", 1, True), ("tpu", 2, True)]
)
def test_several_gpu_processes_use_no_cache_even_if_shared(monkeypatch, platform, count, cached):
    client = jax.devices()[0].client
    assert compilation_cache.is_cache_used(client)
    monkeypatch.setattr(distributed.global_state, "num_processes", count)
    monkeypatch.setattr(processes, "exchange", lambda value: [value] * count)
    try:
        with xla.targeting(xla.Device(platform)):
            processes.start_devices()
        assert compilation_cache.is_cache_used(client) == cached
        options = compiler.get_compile_options(1, 1)  # It must outlive the view of its part.
        debug = options.executable_build_options.debug_options
        assert bool(debug.xla_gpu_per_fusion_autotune_cache_dir) == cached
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
        compilation_cache.reset_cache()
