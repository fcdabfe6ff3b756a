"""Setting a process up for the CPU. It cannot be undone, so each case has a process of its own."""

import json
import os
import platform
import subprocess
import sys

import pytest

from support import user_environment

# A step with 134 MB of scratch space, which is 32,768 small pages.
SCRIPT = """
import resource, sys
import jax, jax.numpy as jnp
from lm.training import MeshShape, cpu

cpu.set_up(eval(sys.argv[1]))
step, x = jax.jit(lambda x: jnp.sin(x @ x.T) @ x), jnp.ones((4096, 8))
faults = []
for _ in range(12):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step(x).block_until_ready()
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print([jax.device_count(), sorted(faults)[6]])
"""


@pytest.mark.parametrize(
    ("mesh", "flags", "devices"),
    [
        ("MeshShape()", "", 1),
        ("MeshShape(data=2)", "", min(2, os.cpu_count())),
        ("MeshShape()", "--xla_force_host_platform_device_count=3", 3),
        ("None", "", 1),
    ],
)
def test_the_devices_follow_the_mesh_and_scratch_space_stays_mapped(mesh, flags, devices):
    environment = user_environment(XLA_FLAGS=flags, JAX_PLATFORMS="cpu")
    command = [sys.executable, "-c", SCRIPT, mesh]
    found, faults = json.loads(subprocess.check_output(command, env=environment))
    assert found == devices
    assert faults < 500 or platform.libc_ver()[0] != "glibc"
