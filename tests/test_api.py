import ast
import subprocess
import sys
from pathlib import Path

import lm


def test_the_names_are_listed_without_importing_them():
    code = "import sys, lm; print(*dir(lm)); assert not {'jax', 'numpy'} & set(sys.modules)"
    listed = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"load", "train", "generate"} <= set(listed)
    assert listed == lm.__all__


def test_type_checkers_see_the_names_that_there_are():
    stub = ast.parse(Path(lm.__file__).with_suffix(".pyi").read_text())
    (declared,) = (node.value for node in stub.body if isinstance(node, ast.Assign))
    assert ast.literal_eval(declared) == lm.__all__
    assert all(callable(getattr(lm, name)) for name in lm.__all__)
