"""Faults for the processes that share the local backend's file."""

import os
import signal
import sqlite3
from contextlib import closing

import psutil

from tests.support.waiting import wait_until


def freeze_outside_a_transaction(process):
    """Stop `process` while we hold the file's lock. Inside a write, it would lock everyone out."""
    with closing(sqlite3.connect(os.environ["AIOLEADER_LOCAL_PATH"], timeout=30)) as file:
        file.execute("BEGIN EXCLUSIVE")
        process.signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
