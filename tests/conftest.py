import gc
import os
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import settings

# Before jax starts: four virtual devices, for the sharding tests. `support.run_lm` undoes it.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# The tests' programs are tiny, so compiling them is most of the time. Each is compiled once for
# all processes, with little optimisation.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
if version("jax").startswith("0.10."):  # Its older code generator compiles about twice as fast.
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.03"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / ".jax_cache"))

gc.set_threshold(50_000)  # As the command sets it.

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="Run the longest tests at full length.")


@pytest.fixture(scope="session")
def full(request):
    return request.config.getoption("--full")


@pytest.fixture(autouse=True, scope="session")
def private_caches(tmp_path_factory):
    os.environ["LM_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


def refuse_skip(report, is_marked):
    """CI runs the marked tests in a second stage, so with LM_NO_SKIPS=unmarked those may skip."""
    allowed = {"all": False, "unmarked": is_marked}.get(os.environ.get("LM_NO_SKIPS"), True)
    if report.skipped and not allowed:
        report.outcome, report.longrepr = "failed", f"Skipped under LM_NO_SKIPS: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return refuse_skip((yield), any(map(item.get_closest_marker, ("data", "hub", "peer"))))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return refuse_skip((yield), is_marked=True)  # The second stage collects every module.
