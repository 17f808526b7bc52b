"""The extras are optional."""

import sys

from tests.support.paths import IMPORT_ROOT

PROGRAM = """
import importlib, sys
import aioleader, aioleader.testing

print(sorted({"fastapi", "starlette", "h11", "pydantic", "prometheus_client"} & set(sys.modules)))
for missing, extra in [("fastapi",) * 2, ("h11", "fastapi"), ("prometheus_client", "prometheus")]:
    sys.modules[missing] = None
    try:
        importlib.import_module(f"aioleader.{extra}")
    except ImportError as error:
        print(error)
    del sys.modules[missing]
"""


def test_importing_aioleader_loads_no_extra_and_a_missing_one_is_named(spawn):
    child = spawn([sys.executable, "-c", PROGRAM], cwd=IMPORT_ROOT)
    assert child.wait() == 0
    loaded, *errors = child.stdout.splitlines()
    assert loaded == "[]"
    for error, extra in zip(errors, ["fastapi", "fastapi", "prometheus"], strict=True):
        assert f'pip install ".[{extra}]"' in error
