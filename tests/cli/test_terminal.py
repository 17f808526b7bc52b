"""The command line on a pseudo-terminal."""

import os
import select
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest

from tests.cli.conftest import AIOLEADER
from tests.support.paths import IMPORT_ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("local")

LOGIN = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    def __init__(self, arguments, cleanup):
        self.screen = ""
        self._master, slave = os.openpty()
        cleanup.callback(os.close, self._master)
        cleanup.callback(os.close, slave)
        command = [sys.executable, "-c", LOGIN, *AIOLEADER, *arguments]
        self.process = cleanup.enter_context(
            subprocess.Popen(command, stdin=slave, cwd=IMPORT_ROOT)
        )
        cleanup.callback(self.process.kill)
        cleanup.callback(lambda: print(self.screen))

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, text, times=1):
        def shown():
            with suppress(OSError):
                while select.select([self._master], [], [], 0)[0]:
                    self.screen += os.read(self._master, 4096).decode()
            return self.screen.count(text) >= times

        wait_until(shown)


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    with ExitStack() as cleanup:
        yield lambda *arguments: Terminal(arguments, cleanup)


def test_the_command_reads_the_terminal_survives_ctrl_z_and_ends_on_ctrl_c(terminal):
    session = terminal("run", "job", "--", "sed", "s/^/got /")
    session.type("one\n")
    session.expect("got one")
    session.type("\x1a")
    session.expect("^Z")
    session.type("two\n")
    session.expect("got two")
    session.type("\x03")
    assert session.process.wait(30) == 130
    session.expect("left the election, holding nothing")


def test_the_terminal_is_restored_once_a_command_that_had_it_has_been_stopped(terminal, cli):
    script = "stty raw; echo took it; exec cat"
    session = terminal("run", "job", "--rejoin", "--lease-duration=10m", "--", "sh", "-c", script)
    session.expect("took it")
    cli("resign", "job", "--timeout=0")
    session.expect("campaigning again")
    session.type("\x03")
    assert session.process.wait(30) == 130


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_no_color_is_set(terminal, monkeypatch, no_color):
    monkeypatch.setenv("NO_COLOR", no_color)
    session = terminal("doctor", "job")
    session.expect("Ready for job")
    assert ("\x1b[32m" in session.screen) == (not no_color)
