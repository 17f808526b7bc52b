"""Where the project's files are.

nox runs the tests from a folder of links to everything in the checkout but the package, so that
they import the installed wheel. Run any other way, these two folders are the same.
"""

from pathlib import Path

# The real checkout, to build or clone. Python started here imports the package's sources.
CHECKOUT = Path(__file__).resolve().parents[2]

# The working directory or PYTHONPATH for a child process that imports `tests`.
IMPORT_ROOT = Path(__file__).absolute().parents[2]

# With this folder on its PYTHONPATH, a child process imports the Kubernetes client faster.
QUICK_START = IMPORT_ROOT / "tests" / "support" / "quick_start"
