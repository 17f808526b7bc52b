"""A container's arbitrary uid has no passwd entry, and often no HOME."""

import subprocess
import sys

WITHOUT_A_HOME = """
import asyncio, os, pwd, sys
del os.environ["HOME"]
pwd.getpwuid = {}.__getitem__
from aioleader import leader
from aioleader.backends import KubernetesBackend
async def main():
    async with leader("job", backend=KubernetesBackend(kubeconfig=sys.argv[1])) as term:
        print(term.valid, os.environ.get("HOME"))
asyncio.run(main())
"""


def test_a_user_without_a_home_leads(kubeconfig):
    command = [sys.executable, "-c", WITHOUT_A_HOME, kubeconfig]
    assert subprocess.check_output(command, text=True, timeout=60) == "True None\n"
