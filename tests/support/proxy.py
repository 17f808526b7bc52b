"""A TCP proxy that injects network faults.

It runs on a thread of its own, so it works while the caller's event loop is blocked. A fault is
in force when its method returns. A stream that has lost bytes never carries any again, as no real
TCP stream has a gap: such a connection stays silent after `heal()`, until the client gives up.
"""

import asyncio
import collections
import contextlib
import socket
import struct
import threading
import time

from tests.support.ports import HOST, free_port

_TLS_HELLO = b"\x16\x03"
_TLS_ALERT = b"\x17\x03\x03\x00\x13"  # A TLS 1.3 record of two bytes, such as close_notify.
_REPLY_TIME = 0.5  # An ordinary reply is taken to be complete this long after its request.


class Proxy:
    """Forwards loopback `port` to `target_port`, from its creation until it is closed.

    Attributes:
        total_connections: How many connections clients have opened.
        lost_replies: How often `lose_next_reply` has lost a reply.
    """

    def __init__(self, target_port):
        self.port = free_port()
        self.total_connections = 0
        self.lost_replies = 0
        self._target_port = target_port
        self._faults = _Faults()
        self._links = set()
        self._listener = self._bind()
        self._listening = False
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        self.heal()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    @property
    def url(self):
        return f"https://{HOST}:{self.port}"

    @property
    def open_connections(self):
        """How many connections clients hold open, dead ones included."""
        return self._call(lambda: sum(link.client.is_open for link in self._links))

    def refuse(self):
        """Refuse new connections and reset the open ones."""
        self._call(self._refuse)

    def black_hole(self):
        """Let nothing pass either way, on open connections or new ones."""
        self._set(black_hole=True)

    def kill_open(self):
        """Make the open connections silently dead. New ones work."""
        self._call(lambda: [link.kill() for link in self._links])

    def mute_replies(self):
        """Pass requests and drop replies. TLS handshakes complete, so new requests land too."""
        self._set(mute=True)

    def delay_replies(self, seconds):
        """Deliver all that the server sends, its half of a handshake too, `seconds` late."""
        self._set(delay=seconds)

    def lose_next_reply(self):
        """Pass the next request on an established connection, and reset it when the reply comes."""
        self._set(lose_reply=True)

    def kill_watches(self):
        """Make the open watches silently dead. Pooled connections and new watches work.

        Under TLS a quiet watch looks like an idle connection, but only on a watch does the server
        speak next. So each connection at rest is marked, and dies if that happens. This blocks
        for up to half a second, to let replies that are under way finish.
        """
        asked = self._call(lambda: {link: link.asked_at for link in self._links})
        time.sleep(max(0, max(asked.values(), default=0) + _REPLY_TIME - time.monotonic()))
        self._call(lambda: [link.suspect_unless_used_since(at) for link, at in asked.items()])

    def heal(self):
        """End every fault. Dead connections stay dead."""
        self._call(self._heal)

    def close(self):
        if self._loop.is_closed():
            return
        self.refuse()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._listener.close()

    def _call(self, function):
        async def call():
            return function()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(timeout=30)

    def _set(self, **faults):
        self._call(lambda: vars(self._faults).update(faults))

    def _bind(self):
        listener = socket.socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((HOST, self.port))
        listener.setblocking(False)
        return listener

    def _heal(self):
        self._faults = _Faults()
        if not self._listening:
            self._listener.listen(1024)
            self._loop.add_reader(self._listener, self._accept)
            self._listening = True

    def _refuse(self):
        self._loop.remove_reader(self._listener)
        # A child that another thread is starting has a copy of the socket until its exec. After
        # close() alone, that copy would go on listening, and the bind below would fail.
        with contextlib.suppress(OSError):  # It was not listening.
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._listener = self._bind()  # Keeps the port ours; with no listen() it refuses.
        self._listening = False
        for link in list(self._links):
            link.reset()

    def _accept(self):
        try:
            client, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        self.total_connections += 1
        self._links.add(_Link(self, client))


class _Faults:
    black_hole = False
    mute = False
    lose_reply = False
    delay = 0.0


class _Link:
    """One client's connection, and the connection to the server that carries it on."""

    def __init__(self, proxy, client):
        self._proxy = proxy
        self._loop = asyncio.get_running_loop()
        self.asked_at = time.monotonic()
        self._turns = 0  # How often the client has started to speak.
        self._handshake_turns = 0
        self._answered = True  # The server spoke last.
        self._suspect = False  # Dies if the server speaks next.
        self._doomed = False  # Is reset when the server speaks next.
        self._passes_requests = self._passes_replies = True
        self._replies = collections.deque()
        self.client = _End(client, self._from_client)
        self.client.start_reading()
        self._server = _End(socket.socket(), self._from_server)
        if proxy._faults.black_hole:
            self.kill()
        else:
            self._server.connect(proxy._target_port)

    def kill(self):
        self._passes_requests = self._passes_replies = False

    def reset(self):
        self.client.reset()
        self._server.reset()
        self._proxy._links.discard(self)

    def suspect_unless_used_since(self, asked_at):
        self._suspect = self.asked_at == asked_at and self._answered and self._turns > 0

    def _from_client(self, data):
        if self._proxy._faults.black_hole:
            self.kill()
        if not data:
            self.client.close()
        if not self._passes_requests:
            return
        if data:
            self._note_request(data)
            self._server.send(data)
        else:
            self._server.close()
            self._proxy._links.discard(self)

    def _note_request(self, data):
        self.asked_at = time.monotonic()
        self._suspect = False
        if not self._answered:
            return
        self._answered = False
        self._turns += 1
        if self._turns == 1 and data.startswith(_TLS_HELLO):
            self._handshake_turns = 1
        # The turn after the hello ends the handshake, so only a later one is surely a request.
        established = self._turns > self._handshake_turns + 1
        if self._proxy._faults.lose_reply and established and not data.startswith(_TLS_ALERT):
            self._proxy._faults.lose_reply = False
            self._doomed = True

    def _from_server(self, data):
        faults = self._proxy._faults
        self._answered = True
        if not data:
            self._server.close()
        if self._doomed:
            self._proxy.lost_replies += 1
            self.reset()
            return
        if self._suspect or faults.black_hole:
            self.kill()
        if faults.mute and self._turns > self._handshake_turns:
            self._passes_replies = False
        if self._passes_replies:
            self._replies.append((self._loop.time() + faults.delay, data))
            if len(self._replies) == 1:
                self._deliver()

    def _deliver(self):
        while self._replies:
            due, data = self._replies[0]
            if due > self._loop.time():
                self._loop.call_at(due, self._deliver)
                return
            self._replies.popleft()
            if self._proxy._faults.black_hole:
                self.kill()
            if not self._passes_replies:
                continue
            if data:
                self.client.send(data)
            else:
                self.client.close()
                self._proxy._links.discard(self)


class _End:
    """A socket that calls `receive` with what arrives, and with b"" at the end.

    asyncio's transports open and close over several turns of the loop, in which a fault could
    miss them. This does both at once.
    """

    def __init__(self, sock, receive):
        self._loop = asyncio.get_running_loop()
        self._socket = sock
        self._receive = receive
        self._unsent = bytearray()
        self.is_open = True
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def start_reading(self):
        self._loop.add_reader(self._socket, self._read)

    def connect(self, port):
        self._socket.connect_ex((HOST, port))  # A refusal shows as the end of the stream.
        self.start_reading()

    def send(self, data):
        if self.is_open:
            self._unsent += data
            self._write()

    def close(self):
        """Close once everything is sent."""
        if self.is_open:
            self.is_open = False
            self._loop.remove_reader(self._socket)
            self._write()

    def reset(self):
        if self._socket.fileno() != -1:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._unsent.clear()
            self.is_open = False
            self._loop.remove_reader(self._socket)
            self._write()

    def _read(self):
        try:
            data = self._socket.recv(1 << 18)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._receive(data)

    def _write(self):
        try:
            if self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._socket, self._write)
            return
        self._loop.remove_writer(self._socket)
        if not self.is_open:
            self._socket.close()
