"""The supervisor's event loop: it carries input and output, and dispatches the host's frames."""

import marshal
import os
import select
import socket
import stat
import time

from . import frames
from .agent_socket import AgentSocket
from .channels import Channel, Command, Connection, Dial, ExecReports
from .proxy_ports import ProxyPorts
from .running import RunningCommands
from .starter import Request, Starter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .keeping import Keeper

# Past this size no further output is read, so that the answer to a kill never queues behind much.
_OUTBOX_LIMIT = 256 << 10
# A distant deadline would overflow the timeout of poll().
_MAX_WAIT_SECONDS = 3600
_NO_STREAM = -1
_LAST_CHANNEL = (1 << 32) - 1


class Supervisor:
    """Serves one host. The channel of a command or a connection lives here from its start to its end."""

    def __init__(
        self,
        stream: tuple[int, int],
        environment: dict[bytes, bytes],
        watchdog: socket.socket | None,
        is_machine: bool,
    ) -> None:
        self._input, self._output = stream  # Both are `_NO_STREAM` while a kept sandbox has no host.
        self._keeper: Keeper | None = None
        self._has_watchdog = watchdog is not None
        self._decoder = frames.Decoder(frames.MAX_TRUSTED_PAYLOAD)
        self._outbox = bytearray()  # Encoded frames that the host has not taken yet.
        self._channels: dict[int, Channel] = {}
        self._dials: dict[int, Dial] = {}  # By the number that their channel will have.
        self._last_inbound = frames.FIRST_INBOUND_CHANNEL
        self._next_read: float | None = None  # When output that is being held back may be read.
        self.proxy_ports: ProxyPorts | None = None
        self.agent_socket: AgentSocket | None = None
        self.starter = Starter(environment, watchdog, self._outbox, self._descriptors, is_machine)
        self.commands = RunningCommands(self.starter, self._channels, self._outbox, self._input)

    def carry_exec_reports(self, mediator: socket.socket) -> None:
        self._channels[frames.EXEC_CHANNEL] = ExecReports(self._outbox, mediator)
        self.starter.watches_execs = True

    def keep(self, keeper: "Keeper", apply_settings: "Callable[[bytes], bytes]") -> None:
        """Outlive the host. `apply_settings` takes the START payload of a later one, and returns that of READY."""
        self._keeper = keeper
        self._apply_settings = apply_settings

    def report_execs_unavailable(self, reason: str) -> None:
        self._send(frames.DATA, frames.EXEC_CHANNEL, frames.encode(frames.EXEC_UNAVAILABLE, 0, reason.encode()))

    def run(self, ready_payload: bytes) -> None:
        """Tell the host that the supervisor is ready, and serve it until it has gone."""
        os.set_blocking(self._output, False)
        self._send(frames.READY, 0, ready_payload)
        try:
            while self._goes_on():
                pass
        finally:
            self.starter.kill_waiting_shell()
            self.commands.kill_before_exit(has_watchdog=self._has_watchdog)

    def _goes_on(self) -> bool:
        try:
            has_host = self._run_once()
        except (BrokenPipeError, ConnectionResetError):
            has_host = False
        keeper = self._keeper
        if keeper is None:
            return has_host
        if not has_host:
            self._leave_host(keeper)
        keeper.trim()
        return keeper.deadline is None or time.monotonic() < keeper.deadline

    def _send(self, kind: int, number: int, payload: bytes = b"") -> None:
        self._outbox += frames.encode(kind, number, payload)

    def _run_once(self) -> bool:
        """Wait for events and handle them. Returns False once the host has closed the stream.

        The order matters, since the kernel reuses the number of a closed descriptor at once. Frames and
        listeners come last because they start commands and accept connections. Otherwise an event of a
        descriptor that has just been closed could be taken for one of a new channel or reaper.
        """
        self._flush()
        for moment, chore in self._idle_chores():
            if moment <= time.monotonic():
                chore()

        poller = select.poll()
        self._register_own_descriptors(poller)
        channel_of = self._register_channels(poller)
        ready = [fd for fd, _ in poller.poll(self._milliseconds_to_wait())]

        for fd in ready:
            if fd in channel_of:
                self._serve_channel(channel_of[fd], fd)
        if self._dials:
            self._advance_dials(set(ready))
        for fd in ready:
            if fd in self.commands.by_reaper:
                self.commands.handle_report(self.commands.by_reaper[fd])
            else:
                self.starter.handle_event(fd)
        for fd in ready:
            if fd == self._input:
                if not self._read_frames():
                    return False
            elif self.agent_socket and fd == self.agent_socket.listener.fileno():
                self._accept_for_agent(self.agent_socket)
            elif self.proxy_ports:
                self._serve_proxy_port(self.proxy_ports, fd)
        self.commands.enforce()
        return self._keeper is None or self._serve_keeper(self._keeper, ready)

    def _flush(self) -> None:
        if not self._outbox or self._output == _NO_STREAM:
            return
        try:
            written = os.write(self._output, self._outbox)
        except BlockingIOError:
            return
        del self._outbox[:written]

    # The hosts of a kept sandbox

    def _serve_keeper(self, keeper: "Keeper", ready: list[int]) -> bool:
        """Returns False at the end of the stream."""
        if keeper.has_lost_sender(ready):
            return False
        if stream := keeper.next_stream(ready):
            self._send(frames.REPLACED, 0)
            try:  # noqa: SIM105 - importing contextlib would slow every start
                self._flush()
            except OSError:
                pass
            self._leave_host(keeper)
            keeper.sender, self._input, self._output = stream
            os.set_blocking(self._output, False)
        return True

    def _leave_host(self, keeper: "Keeper") -> None:
        """Forget all that only this host knew of."""
        for fd in {self._input, self._output} - {_NO_STREAM}:
            os.close(fd)
        self._input = self._output = _NO_STREAM
        self._decoder = frames.Decoder(frames.MAX_TRUSTED_PAYLOAD)
        self._outbox.clear()
        for number, channel in list(self._channels.items()):
            if not isinstance(channel, Command):
                self._channels.pop(number).close()
        while self._dials:
            _, dial = self._dials.popitem()
            dial.close()
        for number in self.commands.pauses.keys() - {frames.LASTING_PAUSE}:
            self.commands.end_pause(number)
        keeper.host_has_gone(list(self.commands.by_reaper.values()))

    def _greet_host(self, keeper: "Keeper", settings: bytes) -> None:
        ready_payload = self._apply_settings(settings)
        if frames.LASTING_PAUSE in self.commands.pauses:
            self._send(frames.KEPT, frames.LASTING_PAUSE)
        keeper.hand_to_host(list(self.commands.by_reaper.values()), self._outbox)
        self._send(frames.READY, 0, ready_payload)

    # What to wait for

    def _register_own_descriptors(self, poller: "select.poll") -> None:
        for fd in (*self.commands.by_reaper, *self.starter.spare_reaper_descriptors()):
            poller.register(fd, select.POLLIN)
        if self._input != _NO_STREAM:
            poller.register(self._input, select.POLLIN)
        if self._keeper:
            for fd in self._keeper.descriptors():
                poller.register(fd, select.POLLIN)
            if self._keeper.deadline is not None:
                return  # Connections to the proxy wait in the kernel's backlog for the next host.
        if self._outbox:
            poller.register(self._output, select.POLLOUT)
        # At the limit, further connections wait in the kernel's backlog.
        connections = len(self._channels) - len(self.commands.by_reaper)
        if frames.EXEC_CHANNEL in self._channels:
            connections -= 1
        if self.proxy_ports and connections < frames.MAX_CONNECTIONS:
            for listener in self.proxy_ports.sockets():
                poller.register(listener, select.POLLIN)
        if self.agent_socket and self.agent_socket.next_channel is not None:
            poller.register(self.agent_socket.listener, select.POLLIN)
        for dial in self._dials.values():
            if dial.peer:
                poller.register(dial.peer, select.POLLOUT)

    def _register_channels(self, poller: "select.poll") -> dict[int, Channel]:
        """Returns the channel of each descriptor that it registers.

        Output for which the host has no room stays in its pipe, so a command that floods only blocks itself.
        """
        channel_of = {}
        has_room = len(self._outbox) < _OUTBOX_LIMIT
        now = time.monotonic()
        self._next_read = None
        for channel in self._channels.values():
            if channel.unread_until > now:
                if self._next_read is None:  # The oldest channel comes first, and is due first.
                    self._next_read = channel.unread_until
            elif channel.discarding or (has_room and channel.credit > 0):
                for fd in channel.sources:
                    poller.register(fd, select.POLLIN)
                    channel_of[fd] = channel
            if channel.unwritten and channel.sink is not None:
                poller.register(channel.sink, select.POLLOUT)
                channel_of[channel.sink] = channel
        return channel_of

    def _milliseconds_to_wait(self) -> float | None:
        """None if nothing is due at any time, so that an idle supervisor never wakes."""
        times = self.commands.wake_up_times()
        for dial in self._dials.values():
            times.append(dial.deadline)
        for due_at, _ in self._idle_chores():
            times.append(due_at)
        linger_deadline = self._keeper.deadline if self._keeper else None
        for moment in (self._next_read, linger_deadline):
            if moment is not None:
                times.append(moment)
        if not times:
            return None
        seconds = max(min(times) - time.monotonic(), 0)
        return min(seconds, _MAX_WAIT_SECONDS) * 1000

    def _idle_chores(self) -> "list[tuple[float, Callable[[], None]]]":
        """What to do between commands, each with the time at which it is due.

        They wait while the host awaits an answer, and while a command runs that could tamper with a waiting shell.
        """
        if self._outbox or self.commands.is_busy():
            return []
        starter = self.starter
        chores = (
            (starter.time_to_start_shell(), starter.start_waiting_shell),
            (starter.time_to_end_spares(), starter.end_spares),
        )
        return [(moment, chore) for moment, chore in chores if moment is not None]

    # Frames from the host

    def _read_frames(self) -> bool:
        """Returns False at the end of the stream."""
        data = os.read(self._input, frames.CHUNK)
        if not data:
            return False
        self.commands.host_last_heard = time.monotonic()
        for kind, number, payload in self._decoder.feed(data):
            self._dispatch(kind, number, payload)
        return True

    def _dispatch(self, kind: int, number: int, payload: bytes) -> None:
        if kind in (frames.SPAWN, frames.SERVE):
            request = Request(*marshal.loads(payload))
            self.commands.start(number, request, is_service=kind == frames.SERVE)
        elif kind == frames.BEAT:
            (suspended_nanoseconds,) = frames.NUMBER.unpack(payload)
            if suspended_nanoseconds:
                self.commands.postpone_deadlines(suspended_nanoseconds / 1e9)
                self._send(frames.BEAT, 0)
        elif kind == frames.PAUSE:
            self.commands.pauses.setdefault(number, time.monotonic())
            self.commands.freeze_or_thaw()
            self._send(frames.END, number)
        elif kind == frames.CLOSE and number in self.commands.pauses:
            self.commands.end_pause(number)
        elif kind == frames.REMEMBER and self._keeper:
            self._keeper.labels[number] = marshal.loads(payload)
            self._keeper.forget_labels_but(set(self._channels))
        elif kind == frames.START and self._keeper:
            self._greet_host(self._keeper, payload)
        elif kind == frames.SET_ALLOWED and self.proxy_ports:
            self.proxy_ports.set_allowed(marshal.loads(payload))
            self._send(frames.END, number)
        elif kind == frames.ACCEPT_AGENT and self.agent_socket:
            self.agent_socket.next_channel = number
        elif kind == frames.SET_KNOWN_HOSTS and self.agent_socket:
            self.agent_socket.set_known_hosts(marshal.loads(payload))
            self._send(frames.END, number)
        elif kind == frames.CHECK_DIRECTORY:
            self._send(frames.END if _is_plain_directory(marshal.loads(payload)) else frames.CLOSE, number)
        elif kind == frames.CONNECT:
            self._dials[number] = Dial(*marshal.loads(payload))
        elif kind == frames.CLOSE and number in self._dials:
            self._dials.pop(number).close()
        elif number in self._channels:  # Otherwise it ended while the frame was on its way.
            self._dispatch_to_channel(self._channels[number], kind, payload)

    def _dispatch_to_channel(self, channel: Channel, kind: int, payload: bytes) -> None:
        if kind == frames.CREDIT:
            channel.credit += frames.NUMBER.unpack(payload)[0]
        elif kind in (frames.DATA, frames.END, frames.CLOSE):
            channel.unwritten += payload
            if kind != frames.DATA:
                channel.input_ended = True
            if kind == frames.CLOSE:
                channel.discarding = True
            channel.write()
            self._forget_if_done(channel)
        elif isinstance(channel, Command):
            if kind == frames.KILL:
                channel.request_kill()
            elif kind == frames.SIGNAL:
                channel.send_signal(frames.NUMBER.unpack(payload)[0])
            elif kind == frames.RESIZE:
                channel.resize(*frames.PAIR.unpack(payload))

    # Channels and connections

    def _serve_channel(self, channel: Channel, fd: int) -> None:
        if fd in channel.sources:
            channel.read(fd)
        elif fd == channel.sink:
            channel.write()
        self._forget_if_done(channel)

    def _forget_if_done(self, channel: Channel) -> None:
        """A connection is done when the host has closed it and all of the host's data has been written."""
        if isinstance(channel, Connection) and channel.discarding and channel.sink is None:
            channel.close()
            self._channels.pop(channel.number, None)

    def _new_inbound_number(self) -> int:
        if self._last_inbound == _LAST_CHANNEL:
            self._last_inbound = frames.FIRST_INBOUND_CHANNEL
        else:
            self._last_inbound += 1
        return self._last_inbound

    def _serve_proxy_port(self, ports: ProxyPorts, fd: int) -> None:
        if fd in ports.listeners:
            self._accept(*ports.listeners[fd])
        elif ports.resolver and fd == ports.resolver.fileno():
            denial = ports.answer_query()
            if denial:
                # The proxy learns of the denied name as if a program had connected, said so and hung up.
                number = self._new_inbound_number()
                self._send(frames.ACCEPT, number)
                self._send(frames.DATA, number, denial)
                self._send(frames.CLOSE, number)

    def _accept(self, listener: socket.socket, proxy_request: bytes) -> None:
        try:
            peer, _ = listener.accept()
            with peer:
                connection = Connection(self._new_inbound_number(), self._outbox, peer)
        except OSError:
            return  # The client has given up, or descriptors are short.
        self._channels[connection.number] = connection
        if proxy_request:
            connection.credit -= len(proxy_request)
            connection.send(frames.DATA, proxy_request)

    def _accept_for_agent(self, agent: AgentSocket) -> None:
        assert agent.next_channel is not None
        try:
            peer, _ = agent.listener.accept()
            with peer:
                self._channels[agent.next_channel] = Connection(agent.next_channel, self._outbox, peer)
        except OSError:
            return  # The client has given up, or descriptors are short.
        agent.next_channel = None

    def _advance_dials(self, ready: set[int]) -> None:
        now = time.monotonic()
        # This is decided for all dials first, since a next attempt may reuse a descriptor in `ready`.
        answered = {number for number, dial in self._dials.items() if dial.is_among(ready)}
        for number, dial in list(self._dials.items()):
            if number in answered:
                connection = dial.finish(number, self._outbox)
                if connection:
                    self._channels[number] = connection
                    del self._dials[number]
                    continue
            elif now < dial.deadline:
                continue
            dial.try_next()
            if dial.peer is None:
                self._send(frames.CLOSE, number)
                del self._dials[number]

    def _descriptors(self) -> list[int]:
        """What a new reaper inherits and must close, or the other ends would never see these close."""
        descriptors = [self._input, self._output, *self.commands.by_reaper]
        if self._keeper:
            descriptors += self._keeper.descriptors()
        for channel in self._channels.values():
            descriptors += channel.descriptors()
        for dial in self._dials.values():
            if dial.peer:
                descriptors.append(dial.peer.fileno())
        if self.proxy_ports:
            descriptors += [listener.fileno() for listener in self.proxy_ports.sockets()]
        if self.agent_socket:
            descriptors.append(self.agent_socket.listener.fileno())
        return descriptors


def _is_plain_directory(path: bytes) -> bool:
    while path.strip(b"/"):
        try:
            if not stat.S_ISDIR(os.lstat(path).st_mode):
                return False
        except OSError:
            return False
        path = os.path.dirname(path)
    return True
