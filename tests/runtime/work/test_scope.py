"""The work scope with real bodies, on a real API server, on asyncio's loop and on uvloop."""

import asyncio
import contextlib
import sys
import threading
import time

import anyio
import pytest
import uvloop

from aioleader import Election, LeadershipLost, LossReason, leader
from aioleader.backends import KubernetesBackend
from tests.support.waiting import eventually, wait_until


@pytest.fixture(autouse=True)
def no_lingering(monkeypatch):
    """Close the backend with its last call, so that any task which is left then is a leak."""
    monkeypatch.setattr("aioleader._election.lock_store._loop_cancels_at_exit", lambda: False)


class Stage:
    def __init__(self, cluster, namespace, kubeconfig, loop_factory):
        self._cluster, self._namespace, self._loop_factory = cluster, namespace, loop_factory
        self.backend = KubernetesBackend(kubeconfig=kubeconfig, events=False)

    def run(self, coroutine):
        async def checked():
            await coroutine
            await asyncio.sleep(0)  # A cancel that leaked would be raised here.
            assert asyncio.current_task().cancelling() == 0
            assert len(asyncio.all_tasks()) == 1

        with asyncio.Runner(loop_factory=self._loop_factory) as runner:
            runner.run(checked())

    def leader(self, **options):
        return leader("work", backend=self.backend, identity="me", **options)

    def oust(self):
        """Clear the holder. The leader completes the release, but only once its work has ended."""
        self._cluster.patch_lease(self._namespace, "work", {"spec": {"holderIdentity": ""}})

    @property
    def released(self):
        return self._cluster.lease(self._namespace, "work")["spec"]["leaseDurationSeconds"] == 1

    @contextlib.asynccontextmanager
    async def losing(self, **options):
        with pytest.raises(LeadershipLost) as lost:
            async with self.leader(**options) as term:
                self.oust()
                yield term
        assert lost.value.reason is LossReason.OVERWRITTEN
        assert not term.valid


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def stage(request, cluster, namespace, kubeconfig):
    return Stage(cluster, namespace, kubeconfig, request.param)


async def forever():
    await asyncio.Event().wait()


def test_every_task_of_a_task_group_cleans_up_before_the_release(stage):
    released_during_cleanup = []

    async def child():
        try:
            await forever()
        finally:
            await asyncio.sleep(0.1)
            released_during_cleanup.append(stage.released)

    async def main():
        async with stage.losing(), asyncio.TaskGroup() as group:
            for _ in range(3):
                group.create_task(child())

    stage.run(main())
    assert released_during_cleanup == [False] * 3
    assert stage.released


def test_a_tight_wait_for_loop_stops(stage):
    async def main():
        queue = asyncio.Queue()
        async with stage.losing(lease_duration=4):
            while True:
                queue.put_nowait(None)
                await asyncio.wait_for(queue.get(), 10)
                if sys.version_info >= (3, 12):  # There it would never yield to the event loop.
                    await asyncio.sleep(0)

    stage.run(main())


def test_a_subprocess_is_terminated_and_reaped_by_its_finally(stage):
    async def main():
        child = await asyncio.create_subprocess_exec(sys.executable, "-c", "input()", stdin=-1)
        async with stage.losing():
            try:
                await child.wait()
            finally:
                child.terminate()
                await child.communicate()
        assert child.returncode == -15

    stage.run(main())


def test_the_release_waits_for_a_thread(stage):
    seen = []

    def work(term):
        while term.valid:
            time.sleep(0.01)
        time.sleep(0.2)
        seen.append(stage.released)

    async def main():
        async with stage.leader() as term:
            assert await term.to_thread(threading.get_ident) != threading.get_ident()
            asyncio.get_running_loop().call_later(0.2, stage.oust)
            await term.to_thread(work, term)

    with pytest.raises(LeadershipLost):
        stage.run(main())
    assert seen == [False]
    assert stage.released


def test_work_that_swallows_a_cancel_is_cancelled_again(stage):
    async def main():
        swallowed = 0
        async with stage.losing(lease_duration=4):
            for _ in range(2):
                with contextlib.suppress(asyncio.CancelledError):
                    await forever()
                swallowed += 1
            await forever()
        assert swallowed == 2

    stage.run(main())


def test_a_block_that_swallows_the_cancel_and_returns_still_raises_the_loss(stage):
    async def main():
        async with stage.losing():
            with contextlib.suppress(asyncio.CancelledError):
                await forever()

    stage.run(main())


def test_a_body_that_blocks_past_the_deadline_raises_and_its_line_is_logged(stage, caplog):
    seen = []

    async def main():
        async with stage.leader(lease_duration=4, renew_deadline=2) as term:
            wait_until(lambda: "the term ran out" in caplog.text)  # the blocking line
            seen.append((term.valid, term.remaining))

    with pytest.raises(LeadershipLost) as lost:
        stage.run(main())
    assert lost.value.reason is LossReason.DEADLINE
    assert seen == [(False, 0)]
    assert "# the blocking line" in caplog.text


def test_a_body_makes_no_step_after_a_stall_in_another_task(stage):
    steps = []

    async def main():
        async with stage.leader(lease_duration=4, renew_deadline=2) as term:
            asyncio.get_running_loop().call_later(0.05, time.sleep, 2.1)
            while True:
                steps.append(term.valid)
                await asyncio.sleep(0.1)

    with pytest.raises(LeadershipLost):
        stage.run(main())
    assert steps
    assert all(steps)


def test_a_short_stall_keeps_the_term(stage):
    async def main():
        async with stage.leader(lease_duration=12, retry_period=0.3) as term:
            time.sleep(1)
            left = term.remaining
            await eventually(lambda: term.remaining > left)

    stage.run(main())


def test_slow_loop_iterations_within_the_limit_keep_the_term_and_are_logged(stage, caplog):
    async def main():
        async with stage.leader(lease_duration=11, renew_deadline=10, retry_period=0.1) as term:
            renewals, left = 0, term.remaining
            while renewals < 2:
                time.sleep(0.45)
                await asyncio.sleep(0)
                before, left = left, term.remaining
                renewals += left > before - 0.45

    stage.run(main())
    assert "the event loop is slow" in caplog.text


def test_the_bodys_own_error_comes_out_as_itself_after_the_release(stage):
    async def main():
        async with stage.leader():
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        stage.run(main())
    assert stage.released


def test_an_error_in_the_cleanup_after_a_loss_comes_out_as_itself(stage):
    async def main():
        with pytest.raises(KeyError):
            async with stage.leader():
                stage.oust()
                try:
                    await forever()
                finally:
                    raise KeyError

    stage.run(main())


def test_an_outer_cancel_at_the_moment_of_loss_stays_a_cancellation(stage):
    async def body():
        async with stage.leader():
            stage.oust()
            try:
                await forever()
            except asyncio.CancelledError:
                asyncio.current_task().cancel()
                await forever()

    async def main():
        task = asyncio.create_task(body())
        await asyncio.wait([task])
        assert task.cancelled()

    stage.run(main())


def test_an_outer_timeout_stays_a_timeout_and_releases(stage):
    async def main():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout, stage.leader():
                timeout.reschedule(0)
                await forever()

    stage.run(main())
    assert stage.released


def test_an_outer_anyio_scope_catches_its_own_cancel_and_releases(stage):
    async def main():
        with anyio.CancelScope() as scope:
            async with stage.leader():
                scope.cancel()
                await forever()
        assert scope.cancelled_caught

    stage.run(main())
    assert stage.released


def test_an_election_left_running_at_the_end_of_the_loop_still_releases(stage):
    election = Election("work", backend=stage.backend)
    cleanups = []

    @election.job
    async def job(term):
        try:
            await forever()
        finally:
            await asyncio.sleep(0.05)
            cleanups.append(stage.released)

    async def main():
        task = asyncio.create_task(election.run())
        await election.leading.wait()
        await asyncio.sleep(0.05)
        return task

    with asyncio.Runner(loop_factory=stage._loop_factory) as runner:
        task = runner.run(main())
    assert task.cancelled()
    assert cleanups == [False]
    assert stage.released
