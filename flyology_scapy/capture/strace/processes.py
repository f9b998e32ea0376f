"""The life of processes: forks, spawns, kills and exits."""

import re

from flyology_scapy.capture.events import Closing, Exit, Killer, Running, Spawn, SpawnFailed, authority_of
from flyology_scapy.capture.strace.channels import Channels
from flyology_scapy.capture.strace.model import Coordinator, Image, Process, Socket, remember
from flyology_scapy.capture.strace.syntax import (
    FIRST_STRING,
    SIGKILL,
    STRING,
    Call,
    ending_of,
    pid_in,
    returned_pid,
    unescape,
    waited_pid,
)
from flyology_scapy.protocol.frame import Authority
from flyology_scapy.protocol.wire import AUTHORITY_FLAGS, CAPABILITY_FD, CONTROL_FD, Sender

_AUTHORITY_PREFIX = AUTHORITY_FLAGS[0].partition("coordinator")[0].encode()
_ARGUMENTS = re.compile(rb', \[((?:"(?:[^"\\]++|\\.)*+"(?:\.\.\.)?+(?:, )?+)*+)')


class Processes:
    """`by_thread` has every live thread. Thread 0 is the one whose lines have no process id."""

    def __init__(self, channels: Channels, shown: set[bytes]) -> None:
        self.by_thread: dict[int, Process] = {}
        self._channels = channels
        self._shown = shown

    def meet(self, call: Call) -> Process:
        """The process of a thread whose birth the log has not shown."""
        unnamed = self.by_thread.get(0)
        if call.pid and unnamed and not unnamed.pid and (unnamed.last_child or len(unnamed.threads) > 1):
            process = unnamed  # on stderr the first process gets a prefix once it has company
            process.pid = call.pid
        elif not call.pid and self.by_thread:
            return next(iter(self.by_thread.values()))  # and the last one loses it again
        else:
            process = Process(call.pid, call.time_ns)
        self.add_thread(process, call.pid)
        return process

    def add_thread(self, process: Process, thread: int) -> None:
        process.threads.add(thread)
        remember(self.by_thread, thread, process)

    def join(self, process: Process, coordinator: Coordinator) -> None:
        """`process` acted as this coordinator, so it is that, or one of its threads."""
        known = coordinator.process = coordinator.process or process
        known.coordinator = process.coordinator = coordinator
        if process.certain:
            return
        # A log on stderr that shows no forks never says which pid its unprefixed lines belong to.
        unnamed = self.by_thread.get(0)
        if unnamed and unnamed is not known and not (unnamed.pid or unnamed.image or unnamed.coordinator):
            self.add_thread(known, 0)
        if known is not process:
            known.sockets.update(process.sockets)
            for thread in process.threads:
                self.add_thread(known, thread)

    def forked(self, process: Process, call: Call) -> None:
        if not (pid := returned_pid(call)):
            return
        if b"CLONE_THREAD" in call.args:
            self.add_thread(process, pid)
            return
        sockets = process.sockets if b"CLONE_FILES" in call.args else dict(process.sockets)
        child = Process(pid, call.time_ns, True, parent=process, sockets=sockets, image=process.image)
        process.last_child = child
        self.add_thread(child, pid)
        if process.image:
            process.image.processes.append(child)

    def executed(self, process: Process, call: Call) -> None:
        authority, executable = self._command_line(call)
        if call.result is not None and call.result < 0:
            if authority and not process.image:  # reported when the process ends: a PATH search goes on
                reason = b"".join(call.note.split()[:1])
                process.failed_spawn = SpawnFailed(*authority, executable, reason)
            return
        process.certain, process.failed_spawn = True, None
        # A filter hides close-on-exec, so only an image's lanes are taken to outlive an exec.
        inherited, process.sockets = process.sockets, {}
        if authority is None:
            return
        if not (process.parent or process.image):
            inherited = self._inherit_unseen(process, authority) | inherited
        if not process.image and (b"close" not in self._shown or self._shown.isdisjoint((b"dup2", b"dup3"))):
            inherited = {}  # the log does not show what is on the lanes' descriptors by now
        lanes = {fd: inherited.get(fd) or Socket() for fd in (CONTROL_FD, CAPABILITY_FD)}
        if not process.image:
            image = self._new_image(process, authority)
            self.place(process, image)
            for fd, socket in lanes.items():
                if socket.image or socket.foreign:  # the parent's own
                    socket = lanes[fd] = Socket()
                socket.bind(image, Sender.Agent, fd == CONTROL_FD)
            self._channels.event(image, Sender.Coordinator, Spawn(*authority, process.pid, executable))
        process.sockets = lanes

    def _inherit_unseen(self, process: Process, authority: Authority) -> dict[int, Socket]:
        """Its fork was filtered out. A silent image with its authority is a script that started it."""
        image = self._channels.by_authority.get(authority)
        if not (image and image.processes) or image.control[Sender.Agent].sends_shown:
            return {}
        process.parent = image.processes[0]
        self.place(process, image)
        return process.parent.sockets

    def _command_line(self, call: Call) -> tuple[Authority | None, bytes]:
        path = FIRST_STRING.match(call.args)
        if not (path and (listed := _ARGUMENTS.match(call.args, path.end()))):
            return None, b""
        arguments = [(unescape(text), cut) for text, cut in STRING.findall(listed[1])]
        if any(cut and text.startswith(_AUTHORITY_PREFIX) for text, cut in arguments):
            self._channels.note_cut()
            return None, b""
        try:
            return Authority.from_arguments(text.decode("latin-1") for text, _ in arguments), unescape(
                path[1]
            )
        except ValueError:
            return None, b""

    def _new_image(self, process: Process, authority: Authority) -> Image:
        coordinator = self._channels.coordinator_of(process.parent, authority, process)
        if process.parent:
            self.join(process.parent, coordinator)
        return self._channels.new_image(coordinator, authority)

    def found_running(self, process: Process, authority: Authority | None) -> None:
        """Take in a process that was there before the log. It is an image if it has an authority."""
        for thread in process.threads:
            remember(self.by_thread, thread, process)
        if process.parent and process.parent.image:
            self.place(process, process.parent.image)
        elif authority:
            self.place(process, image := self._new_image(process, authority))
            image.joined_late = True
            self._channels.event(image, Sender.Agent, Running(*authority))
            for fd, socket in process.sockets.items():
                socket.bind(image, Sender.Agent, fd == CONTROL_FD)

    def place(self, process: Process, image: Image) -> None:
        process.image = image
        if process.traced:
            image.processes.append(process)

    def killed(self, process: Process, call: Call) -> None:
        pid = pid_in(call.args)
        target = self.by_thread.get(abs(pid)) if pid else process
        if b"SIGKILL" not in call.args or (call.result or 0) < 0 or not (target and target.is_image):
            return
        image = target.image
        if image and image.killer is None:
            by_coordinator = pid < 0 and not process.image
            by_coordinator &= process.coordinator is image.coordinator or not process.certain
            image.killer = Killer.Coordinator if by_coordinator else Killer.Other

    def exiting(self, process: Process, call: Call) -> None:
        process.exiting = Exit(pid_in(call.args) & 0xFF)
        self._let_go(process)
        if process.image and process.is_image and process.image.killer is None:
            process.image.killer = Killer.Other

    def thread_exiting(self, process: Process, call: Call) -> None:
        if not (process.certain and call.pid in (0, process.pid)):
            self._drop_thread(process, call.pid)

    def thread_ended(self, process: Process, call: Call) -> None:
        if not (ending := ending_of(call)):
            return
        whole = bool(ending.signal or ending.code or process.exiting)
        if call.pid in (0, process.pid) and (whole or process.certain or not call.pid):
            self.end(process, ending)
        elif whole or call.pid != process.pid:  # else this may be a thread: its parent will say
            self._drop_thread(process, call.pid)
            if ending.signal and process.image and process.is_image and process.image.killer is None:
                process.image.killer = self._unseen_killer(process.image)

    def _drop_thread(self, process: Process, thread: int) -> None:
        process.threads.discard(thread)
        self.by_thread.pop(thread, None)

    def waited(self, _: Process, call: Call) -> None:
        pid = waited_pid(call)
        if pid and (child := self.by_thread.get(pid)) and (ending := ending_of(call)):
            self.end(child, ending)

    def end(self, process: Process, ending: Exit) -> None:
        self._let_go(process)
        for thread in process.threads:
            if self.by_thread.get(thread) is process:
                del self.by_thread[thread]
        if image := process.image:
            if process.is_image and not image.ended:
                if ending.signal == SIGKILL:
                    killer = self._unseen_killer(image) if image.killer is None else image.killer
                    ending = ending._replace(killer=killer)
                self._channels.exit(image, ending)
            elif process in image.processes:
                image.processes.remove(process)
        process.sockets, process.last_child = {}, None

    def _unseen_killer(self, image: Image) -> Killer:
        watched = image.coordinator.process and image.processes and b"kill" in self._shown
        return Killer.Other if watched else Killer.Unknown

    def _let_go(self, process: Process) -> None:
        if failure := process.failed_spawn:
            process.failed_spawn = None
            image = self._new_image(process, authority_of(failure))
            self._channels.event(image, Sender.Coordinator, failure)
            self._channels.forget(image)
        if (coordinator := process.coordinator) and coordinator.process is process:
            coordinator.ended = True
            for image in coordinator.images:
                self._channels.close(image, Sender.Coordinator, Closing.Process_Ended)

    def finish(self) -> None:
        for process in dict.fromkeys(self.by_thread.values()):
            if process.exiting or process.failed_spawn:
                self.end(process, process.exiting or Exit())
