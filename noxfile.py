"""The project's checks. `nox` runs `check`; `nox --list` shows the others."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["check"]

CHECKOUT = Path(__file__).resolve().parent
PYPROJECT = nox.project.load_toml(CHECKOUT / "pyproject.toml")
EXTRAS = "[fastapi,prometheus]"
# Apart from EXTRAS, because free-threaded Python has no wheel of it. `recipes` has it too.
PSYCOPG = PYPROJECT["project"]["optional-dependencies"]["postgres"]
PYTHONS = ["3.11", "3.12", "3.13", "3.14", "3.14t"]
OLDEST_KUBERNETES = "1.29"


@nox.session
def check(session: nox.Session) -> None:
    """Run lint, docs and tests in one environment. Arguments after -- go to pytest."""
    tools = [*group("lint"), *group("docs"), *group("test"), *group("recipes")]
    install_wheel(session, "--no-compile", *tools)
    # Collecting the tests compiles the modules that they use, which each of pytest's workers would
    # otherwise do for itself. mypy leaves a core free for it.
    collect = ["pytest", "--collect-only", str(stage(session) / "tests")]
    with ThreadPoolExecutor() as pool:
        collected = pool.submit(session.run, *collect, silent=True)
        run_linters(session)
        build_docs(session)
    collected.result()
    run_pytest(session)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    session.install("--no-compile", "--editable", f".{EXTRAS}", *PSYCOPG, *group("lint"))
    run_linters(session)


@nox.session
def tests(session: nox.Session) -> None:
    """Test the built wheel. Arguments after -- go to pytest."""
    install_wheel(session, *group("test"))
    install_recipes(session)
    run_pytest(session)


@nox.session
def tests_free_threaded(session: nox.Session) -> None:
    """As `tests`, without the two packages that lack free-threaded wheels. `pythons` runs it."""
    # psycopg then uses the machine's libpq, and the servers must be in the cache already.
    wanted = [each.replace("[binary,", "[") for each in (*group("test"), *group("recipes"))]
    install_wheel(session, *(each for each in wanted if not each.startswith("py-rattler")))
    run_pytest(session)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/."""
    session.install("--no-compile", *group("docs"))
    build_docs(session)


@nox.session
def api(session: nox.Session) -> None:
    """Write docs/api.md from the docstrings."""
    session.install("--no-compile", *group("docs"))
    session.run("python", "scripts/api_page.py")


@nox.session
@nox.parametrize("version", PYTHONS, ids=PYTHONS)
def pythons(session: nox.Session, version: str) -> None:
    """Run the tests on each supported Python. One that is not on PATH comes from conda-forge."""
    session.install("py-rattler")
    find = f"from tests.support import binaries; print(binaries.python({version!r}))"
    python = str(session.run("python", "-c", find, silent=True, stderr=None)).strip()
    name = "tests_free_threaded" if version.endswith("t") else "tests"
    if name != "tests":
        session.run("python", "-c", "from tests.support import binaries; binaries.install_all()")
    # nox picks a session's interpreter before the session runs, so a second nox takes this one.
    options = ["-s", name, "--force-python", python, "--envdir", str(scratch(session, "nox"))]
    options.append("--error-on-missing-interpreters")
    session.run(sys.executable, "-m", "nox", *options, "--", *session.posargs, external=True)


@nox.session
def oldest_kubernetes(session: nox.Session) -> None:
    """Run the tests that use a cluster on the oldest supported Kubernetes."""
    session.env["AIOLEADER_TEST_KUBERNETES"] = OLDEST_KUBERNETES
    install_wheel(session, *group("test"))
    install_recipes(session)
    run_pytest(session, "-m", "cluster")


@nox.session
def lowest(session: nox.Session) -> None:
    """Run the tests on the lowest declared version of each runtime dependency."""
    pins = scratch(session, "pins") / "lowest.txt"
    session.install("uv")
    resolve = ["pip", "compile", "pyproject.toml", "--all-extras", "--resolution", "lowest-direct"]
    session.run("uv", *resolve, "--no-annotate", "--output-file", str(pins))
    install_wheel(session, "--constraint", str(pins), *group("test"))
    install_recipes(session, "--constraint", str(pins))
    run_pytest(session)


@nox.session
def released(session: nox.Session) -> None:
    """Run the released commit, from the git history, beside the built wheel."""
    install_wheel(session, *group("test"))
    run_pytest(session, "tests/released")


@nox.session
def pods(session: nox.Session) -> None:
    """Run real pods under a kubelet, with no Docker. Arguments after -- go to pytest."""
    install_wheel(session, *PSYCOPG, "psycopg-pool", *group("test"))
    with session.chdir(stage(session)):
        session.run("pytest", "tests/pods", *session.posargs)


@nox.session
def postgres(session: nox.Session) -> None:
    """Run the slow tests of the PostgreSQL backend, which need PgBouncer on this machine."""
    session.env["CI"] = "true"  # Without PgBouncer, fail rather than skip.
    install_wheel(session, *PSYCOPG, *group("test"))
    run_pytest(session, "tests/postgres")


@nox.session
def alerts(session: nox.Session) -> None:
    """Test the manual's alert rules with promtool. Arguments after -- go to pytest."""
    session.install("--editable", ".", *group("test"))
    # These tests need nothing of tests/conftest.py, which would start an API server for them.
    session.run("pytest", "--confcutdir", "tests/alerts", "tests/alerts", *session.posargs)


@nox.session
def mutants(session: nox.Session) -> None:
    """Check that the simulations notice a missing rule. Arguments after -- go to pytest."""
    session.install("--editable", ".", *group("test"))
    # These tests need nothing of tests/conftest.py, which would start an API server for them.
    folder = "tests/simulation/mutant_search"
    session.run("pytest", "-n", "auto", "--confcutdir", folder, folder, *session.posargs)


@nox.session
def soak(session: nox.Session) -> None:
    """Run the simulations, which get the arguments after --, and check cron in every zone."""
    session.install("--editable", ".", *group("test"))
    parts = {"": 1_000_000, ".shards": 200_000, ".choices": 200_000, ".locks": 200_000}
    for part, histories in parts.items():
        package = f"tests.simulation{part}"
        session.run("python", "-m", package, "--histories", str(histories), *session.posargs)
    session.run("python", "-m", "tests.core.schedules.walk")


@nox.session
def bench(session: nox.Session) -> None:
    """Measure aioleader beside other electors. Arguments after -- go to the benchmarks."""
    session.install("--editable", f".{EXTRAS}", *PSYCOPG, *group("bench"))
    session.run("python", "-m", "benchmarks", *session.posargs)


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PYPROJECT, name)


def scratch(session: nox.Session, name: str) -> Path:
    """Return an empty folder in the session's own directory."""
    # Not session.create_tmp(), which moves TMPDIR there. Each test's temporary folder would then
    # lie in the checkout, where the programs that it starts find our pyproject.toml and .git.
    folder = Path(session.virtualenv.location, "scratch", name).absolute()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def install_wheel(session: nox.Session, *others: str) -> None:
    # The tests start hundreds of processes, pip among them, which must not all compile anew.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    folder = scratch(session, "wheel")
    session.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", str(folder), ".")
    (wheel,) = folder.iterdir()
    # In a reused environment, pip would keep an earlier build of the same version.
    session.install("--force-reinstall", "--no-deps", str(wheel))
    session.install(f"{wheel}{EXTRAS}", *others)


def install_recipes(session: nox.Session, *options: str) -> None:
    # These are large, and the tests import little of them.
    session.install("--no-compile", *options, *group("recipes"))


def run_linters(session: nox.Session) -> None:
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


def build_docs(session: nox.Session) -> None:
    session.run("python", "scripts/api_page.py", "--check")
    session.run("zensical", "build", "--clean", "--strict")


def stage(session: nox.Session) -> Path:
    """Return a folder of links to all but the package, whose sources would hide the wheel."""
    folder = scratch(session, "stage")
    for entry in CHECKOUT.iterdir():
        if entry.name != "aioleader" and not entry.name.startswith("."):
            (folder / entry.name).symlink_to(entry)
    return folder


def run_pytest(session: nox.Session, *options: str) -> None:
    session.env["GOGC"] = "400"  # The API servers save CPU by collecting their garbage less often.
    with session.chdir(stage(session)):
        # More workers than cores, since many tests wait for a Lease to run out.
        session.run("pytest", "-n", "8", "--dist", "worksteal", *options, *session.posargs)
