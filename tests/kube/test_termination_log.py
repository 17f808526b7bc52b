"""Finding the termination log, and keeping one mark in it for a whole container."""

import re

import attrs
import pytest

from aioleader import BackendError
from aioleader._kube import termination_log
from aioleader._kube.termination_log import TerminationLog, find_termination_log
from tests.support.mounts import KATA_SOURCE

UID = "0" * 32


def test_all_processes_of_a_container_share_one_line_in_the_stored_format(mounts):
    path = mounts(UID)
    (mark,) = {find_termination_log().write_nonce() for _ in range(46)}
    assert path.read_text() == f"the application's own words\n{mark}\n"
    assert re.fullmatch("aioleader-mark-[0-9a-f]{32}", mark)


def test_processes_that_append_at_the_same_moment_agree_on_the_first_nonce(mounts, monkeypatch):
    def append_just_after_another(log, mark):
        append(log, log._new_nonce())
        append(log, mark)

    path, append = mounts(UID), TerminationLog._append
    monkeypatch.setattr(TerminationLog, "_append", append_just_after_another)
    assert find_termination_log().write_nonce() == path.read_text().split()[-2]


def test_the_quoted_nonce_of_an_earlier_container_is_never_adopted(mounts):
    path = mounts(UID)
    log = find_termination_log()
    dead = attrs.evolve(log, source=log.source[:-8] + "ffffffff").write_nonce()
    path.write_bytes(b"\xff the last container said: " + dead.encode())
    assert log.write_nonce() != dead


def test_a_nonce_that_the_kubelet_would_cut_off_is_not_appended_again_and_again(mounts):
    path = mounts(UID)
    path.write_text("x" * 3000)
    log = find_termination_log()
    mark, size = log.write_nonce(), path.stat().st_size
    assert not log.restore(mark, 4096)
    with pytest.raises(BackendError, match="keeps only 2048 bytes"):
        log.restore(mark, 2048)
    assert path.stat().st_size == size


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        (KATA_SOURCE, "/dev/termination-log", "is mounted from '/ccc.*Kata"),
        (KATA_SOURCE, "/moved", "log /moved is mounted from"),
        ("/", "/dev/termination-log", "is mounted from '/'.*gVisor"),
        ("/", "/moved", "is not mounted in this container"),
        (None, None, "is unreadable"),
    ],
)
def test_in_a_pod_without_the_kubelets_mount_the_real_cause_is_named(
    monkeypatch, source, target, words
):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    termination_log.MOUNTS.write_text(f"9 2 0:34 {source} {target} rw - virtiofs kataShared rw\n")
    if not source:
        termination_log.MOUNTS.unlink()
    with pytest.raises(BackendError, match=words):
        find_termination_log()
