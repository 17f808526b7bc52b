"""When credentials are renewed, on virtual time."""

import asyncio
import base64
import math
from types import SimpleNamespace

import attrs
import pytest
import trustme

from aioleader import _aio
from aioleader._core.errors import BackendError, ConfigurationError
from aioleader._kube.auth import credentials as module
from aioleader._kube.auth import login
from aioleader._kube.auth.credentials import Credentials
from aioleader._kube.auth.login import Issuer, Login, Secret
from aioleader._kube.auth.tls import Tls

pytestmark = pytest.mark.looptime
HOUR = 3600


def now():
    return asyncio.get_running_loop().time()


@pytest.fixture(autouse=True)
def wall(monkeypatch):
    """A wall clock that follows the loop's. Threads would not, so their work runs inline."""

    async def inline(function, *args):
        return function(*args)

    clock = SimpleNamespace(offset=1e9, time=lambda: now() + clock.offset)
    monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(module, "off_loop", inline)
    monkeypatch.setattr(login, "off_loop", inline)
    return clock


@attrs.define
class Cloud:
    """Issues tokens that spell out their own expiry."""

    wall: SimpleNamespace
    lifetime: float = 900
    delay: float = 0.5
    broken: bool = False
    runs: int = 0

    async def issue(self):
        self.runs += 1
        await asyncio.sleep(self.delay)
        if self.broken:
            raise ConfigurationError("log in again")
        expires = self.wall.time() + self.lifetime
        return Secret(f"{self.runs} {expires}", expires=expires)


@pytest.fixture
def cloud(wall):
    return Cloud(wall)


@pytest.fixture
async def credentials(cloud):
    issuer = Issuer("the plugin", cloud.issue, costly=True)
    made = Credentials(Login(Tls(verify=False), issuer=issuer))
    yield made
    await made.aclose()


def at_once(credentials):
    """The current grant, which must come without suspending."""
    with pytest.raises(StopIteration) as done:
        credentials.current().send(None)
    return done.value.value


async def keep_asking(credentials, seconds, *, reject=False):
    end = now() + seconds
    while now() < end:
        grant = await credentials.current()
        if reject:
            credentials.rejected(grant)
        await asyncio.sleep(2)


async def test_expiring_tokens_are_renewed_for_days_and_no_request_waits(
    credentials, cloud, wall, monkeypatch
):
    monkeypatch.setattr(module, "REREAD_PERIOD", HOUR)  # Fewer turns of the loop.
    first = await credentials.current()
    for _ in range(48 * HOUR // 100):
        await asyncio.sleep(100)
        grant = at_once(credentials)
        assert float(grant.authorization.split()[1]) > wall.time() + 200
        assert grant.tls is first.tls
    assert cloud.runs == pytest.approx(48 * HOUR / 600, abs=2)


async def test_requests_share_one_plugin_run_that_outlives_their_timeouts(credentials, cloud):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(credentials.current(), 0.1)
    grants = await asyncio.gather(*(credentials.current() for _ in range(50)))
    assert (len(set(grants)), cloud.runs) == (1, 1)


@pytest.mark.parametrize(("lifetime", "most"), [(math.inf, 1), (60, 21), (-HOUR, 21)])
async def test_endless_short_or_expired_tokens_cause_few_plugin_runs(
    credentials, cloud, lifetime, most
):
    cloud.lifetime = lifetime
    await keep_asking(credentials, 600)
    assert 1 <= cloud.runs <= most


async def test_a_hung_issuer_delays_nothing_until_the_token_expires(credentials, cloud):
    first = await credentials.current()
    cloud.delay = 1e9
    for _ in range(89):
        await asyncio.sleep(10)
        assert at_once(credentials) == first
    await asyncio.sleep(11)
    with pytest.raises(BackendError, match="the plugin gave no answer within 30 s"):
        await credentials.current()
    cloud.delay = 0
    await asyncio.sleep(61)
    assert at_once(credentials) != first


async def test_a_failing_issuer_is_backed_off_from_and_reported_once(credentials, cloud, caplog):
    cloud.broken = True
    for _ in range(300):
        with pytest.raises(BackendError, match="log in again") as caught:
            await credentials.current()
        await asyncio.sleep(1)
    assert caught.value.refused
    assert 10 <= cloud.runs <= 15
    assert len(caplog.records) == 1


async def test_a_rejected_token_is_replaced_for_the_next_request(credentials, cloud):
    first = await credentials.current()
    await asyncio.sleep(5)
    credentials.rejected(first)
    assert await credentials.current() != first
    credentials.rejected(first)
    await asyncio.sleep(60)
    assert cloud.runs == 2


async def test_endless_rejections_cause_few_plugin_runs(credentials, cloud):
    await keep_asking(credentials, 600, reject=True)
    assert 60 <= cloud.runs <= 70  # As few as one within 10 s of each 401 allows.


async def test_a_plugin_runs_within_10_s_of_a_401_however_many_came_before(credentials, cloud):
    await keep_asking(credentials, 120, reject=True)
    for _ in range(10):
        grant = await credentials.current()
        credentials.rejected(grant)
        await asyncio.sleep(10)
        assert at_once(credentials) != grant


async def test_a_silent_issuer_is_named_long_before_it_is_given_up_on(credentials, cloud):
    cloud.delay = 1e9
    with pytest.raises(BackendError, match="the plugin has given no credential yet"):
        await asyncio.wait_for(credentials.current(), 10)


async def test_a_rejected_token_is_still_sent_while_the_issuer_hangs(credentials, cloud):
    first = await credentials.current()
    await asyncio.sleep(5)
    cloud.delay = 1e9
    credentials.rejected(first)
    assert await asyncio.wait_for(credentials.current(), 1.1) == first
    credentials.rejected(first)
    assert at_once(credentials) == first


async def test_a_token_that_expired_in_suspend_is_not_sent(credentials, wall):
    first = await credentials.current()
    wall.offset += 8 * HOUR
    assert await credentials.current() != first


async def test_a_wall_clock_set_back_does_not_put_off_the_renewal(credentials, wall):
    first = await credentials.current()
    wall.offset -= 8 * HOUR
    await asyncio.sleep(700)
    assert at_once(credentials) != first


async def test_refreshing_goes_on_after_every_task_was_cancelled(credentials):
    before = asyncio.all_tasks()
    waiter = asyncio.create_task(credentials.current())
    await asyncio.sleep(0.1)
    for task in asyncio.all_tasks() - before - {waiter}:
        task.cancel()
    assert (await waiter).authorization.startswith("2 ")


async def test_closing_fails_the_requests_that_wait_and_leaves_no_task(credentials):
    before = asyncio.all_tasks()
    waiter = asyncio.create_task(credentials.current())
    await asyncio.sleep(0.1)
    await credentials.aclose()
    with pytest.raises(BackendError, match="closed"):
        await waiter
    assert asyncio.all_tasks() == before


async def test_a_token_file_is_reread_and_a_bad_one_changes_nothing(
    find, write_kubeconfig, tmp_path, monkeypatch, caplog
):
    (file := tmp_path / "token").write_text("first\n")
    monkeypatch.chdir(tmp_path)
    credentials = find(write_kubeconfig({"tokenFile": "token"}).name).credentials
    monkeypatch.chdir("/")
    assert at_once(credentials).authorization == "Bearer first"
    for spoil in (lambda: file.write_text(""), file.unlink):
        spoil()
        await asyncio.sleep(11)
        assert at_once(credentials).authorization == "Bearer first"
    file.write_text("second\n")
    await asyncio.sleep(11)
    assert at_once(credentials).authorization == "Bearer second"
    assert [str(file) in message for message in caplog.messages] == [True, True]


async def test_an_inline_token_is_used_until_its_token_file_appears(
    find, write_kubeconfig, tmp_path
):
    credentials = find(write_kubeconfig({"token": "inline", "tokenFile": "token"})).credentials
    assert at_once(credentials).authorization == "Bearer inline"
    await asyncio.sleep(11)
    assert at_once(credentials).authorization == "Bearer inline"
    (tmp_path / "token").write_text("from-file")
    await asyncio.sleep(11)
    assert at_once(credentials).authorization == "Bearer from-file"


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        ({"token": "new"}, "Bearer new"),
        ({"tokenFile": "token"}, "Bearer from-file"),
        ({"username": "me", "password": "pw"}, "Basic bWU6cHc="),
    ],
)
async def test_a_kubeconfig_that_is_fixed_long_after_a_401_is_used_within_10_s(
    find, write_kubeconfig, tmp_path, user, expected
):
    (tmp_path / "token").write_text("from-file")
    credentials = find(write_kubeconfig({"token": "old"})).credentials
    await keep_asking(credentials, 120, reject=True)
    write_kubeconfig(user)
    await asyncio.sleep(10)
    assert at_once(credentials).authorization == expected


async def test_an_inline_certificate_is_reread(find, write_kubeconfig):
    def write():
        pem = base64.b64encode(trustme.CA().cert_pem.bytes()).decode()
        return write_kubeconfig({"token": "abc"}, {"certificate-authority-data": pem})

    credentials = find(write()).credentials
    first = at_once(credentials).tls
    write()
    await asyncio.sleep(11)
    assert at_once(credentials).tls.get_ca_certs() != first.get_ca_certs()


@pytest.mark.parametrize(
    ("user", "cluster", "warning"),
    [
        ({"token": "new"}, {"server": "https://other.test"}, "server of cluster 'c'"),
        ({"token": "new"}, {"proxy-url": "http://other.test"}, "never moves"),
        ({"token": "new"}, {"certificate-authority": "absent"}, "cannot read"),
        ({"token": ["new"]}, {}, "must be a string"),
        ({}, {}, "has lost its credentials"),
    ],
)
async def test_a_kubeconfig_that_moved_or_broke_leaves_the_old_token_until_it_is_fixed(
    find, write_kubeconfig, caplog, user, cluster, warning
):
    credentials = find(write_kubeconfig({"token": "old"})).credentials
    write_kubeconfig(user, cluster)
    await keep_asking(credentials, 30, reject=True)
    assert at_once(credentials).authorization == "Bearer old"
    assert [warning in message for message in caplog.messages] == [True]
    write_kubeconfig({"token": "mended"})
    await asyncio.sleep(10)
    assert at_once(credentials).authorization == "Bearer mended"


async def test_rereading_keeps_the_context_and_the_namespace(find, write_kubeconfig, caplog):
    target = find(write_kubeconfig({"token": "old"}, namespace="blue"))
    path = write_kubeconfig({"token": "new"}, namespace="green")
    path.write_text(path.read_text().replace("current-context: main", "current-context: other"))
    await keep_asking(target.credentials, 12)
    assert (at_once(target.credentials).authorization, target.namespace) == ("Bearer new", "blue")
    assert "from 'blue' to 'green'" in caplog.text


async def test_a_hung_issuer_does_not_hide_a_fixed_kubeconfig(cloud):
    cloud.delay = 1e9
    logins = [Login(Tls(verify=False), issuer=Issuer("the plugin", cloud.issue, costly=True))]
    credentials = Credentials(logins[0], lambda: logins[-1])
    with pytest.raises(BackendError):
        await credentials.current()
    logins.append(Login(Tls(verify=False), Secret("inline")))
    await asyncio.sleep(10)
    assert at_once(credentials).authorization == "inline"
    await credentials.aclose()


async def test_refreshing_goes_on_after_no_thread_could_start(find, write_kubeconfig, monkeypatch):
    def start_thread(function, name):
        if now() >= threads_again:
            function()
        return now() >= threads_again

    threads_again = now() + 40
    monkeypatch.setattr(_aio, "start_thread", start_thread)
    monkeypatch.setattr(module, "off_loop", _aio.off_loop)
    credentials = find(write_kubeconfig({"token": "old"})).credentials
    write_kubeconfig({"token": "new"})
    await keep_asking(credentials, 30, reject=True)
    assert (await credentials.current()).authorization == "Bearer old"
    await asyncio.sleep(20)
    assert at_once(credentials).authorization == "Bearer new"


async def test_certificates_are_reread_and_half_a_rotation_changes_nothing(
    find, write_kubeconfig, tmp_path
):
    old, new = trustme.CA(), trustme.CA()
    old.cert_pem.write_to_path(tmp_path / "ca")
    old.cert_pem.write_to_path(tmp_path / "cert")
    old.private_key_pem.write_to_path(tmp_path / "key")
    user = {"client-certificate": "cert", "client-key": "key"}
    credentials = find(write_kubeconfig(user, {"certificate-authority": "ca"})).credentials
    contexts = [at_once(credentials).tls]
    for name, pem in [("cert", new.cert_pem), ("key", new.private_key_pem), ("ca", new.cert_pem)]:
        pem.write_to_path(tmp_path / name)
        await asyncio.sleep(11)
        contexts.append(at_once(credentials).tls)
    assert [contexts.index(context) for context in contexts] == [0, 0, 2, 3]
    assert contexts[2].get_ca_certs() != contexts[3].get_ca_certs()
