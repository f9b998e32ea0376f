"""Write a capture as a transcript. Each step is a few words, and `;` or a new line ends it.

spawn 2          image 2 starts, as upgrade 2, and later steps are on its channel
on 1             later steps are on image 1's channel
Hello            a frame, from its kind's sender, by the first word of its name; valid unless options say not
listener         the handoff
close, hangup    the coordinator, or the agent, closes the control lane
exit 0, crash    the image exits, or a third party kills it
kill             the coordinator kills it
wait 0.5         seconds pass
"""

import re
import shlex

from flyology_scapy.analysis.check.checking import check_records
from flyology_scapy.capture import events
from flyology_scapy.capture.records import Record, Recorder, origin_id
from flyology_scapy.protocol.frame import Authority, Frame, encode
from flyology_scapy.protocol.payloads import Provision, encode_payload
from flyology_scapy.protocol.task_results import ExitCause, TaskResult
from flyology_scapy.protocol.wire import Kind, Sender, sender_of

KINDS = {kind.name.split("_")[0]: kind for kind in Kind} | {
    "Ack": Kind.Acknowledgment,
    "Capability_Ready": Kind.Capability_Ready,
    "Adopted": Kind.Capability_Adopted,
    "Revoked": Kind.Admission_Revoked_Message,
}
STEP_NS = 250_000

GREET = "Hello; Ack; Provision; Expect"
PREPARE = f"{GREET}; Capability_Ready; listener; Adopted; Prepared"
CANARY = f"{PREPARE}; Start; Ready"
PROMOTE = f"{CANARY}; Promote; Ack"
DRAIN = "Drain; Drained; exit 0; close"
SERVING = f"spawn 1; {PROMOTE}"
UPGRADED = f"{SERVING}; spawn 2; {PROMOTE}; on 1; {DRAIN}"


class Story:
    def __init__(self, recorder=Recorder.Strace, coordinator=17, name=b"story"):
        self.records, self.time_ns, self.image = [], 1_700_000_000_000_000_000, 0
        self.recorder, self.coordinator, self.origin = recorder, coordinator, origin_id(recorder, name)
        self.counts, self.epochs = {}, {}

    def tell(self, text):
        for step in filter(None, map(shlex.split, re.split(r"[;\n]", text))):
            word, values = step[0], [value for value in step[1:] if "=" not in value]
            options = dict(option.split("=", 1) for option in step[1:] if "=" in option)
            self.time_ns += STEP_NS
            if word in KINDS:
                self._frame(KINDS[word], *values, **options)
            else:
                getattr(self, f"_{word}")(*values, **options)
        return self.records

    @property
    def _authority(self):
        return Authority(self.coordinator, self.image, self.image)

    def _frame(
        self, kind, text=None, seq=None, upgrade=None, by=None, hex=None, poke=None, lost=None, cut=None
    ):
        sender = Sender[by] if by else sender_of(kind)
        count = self.counts[self.image, sender] = int(seq or self.counts.get((self.image, sender), 0) + 1)
        provision = Provision(topology_epoch=self.epochs[self.image], digest=bytes(range(32)))
        payloads = {
            Kind.Provision: encode_payload(provision),
            Kind.Prepared_Message: encode_payload(provision.proof),
            Kind.Ready_Message: encode_payload(provision.proof),
            Kind.Compensation_Message: b"\x03",
        }
        payload = payloads.get(kind, (text or "").encode()) if hex is None else bytes.fromhex(hex)
        authority = self._authority._replace(upgrade=int(upgrade or self.image))
        data = bytearray(encode(Frame(kind, authority, count, payload)))
        if poke:
            offset, value = map(int, poke.split(":"))
            data[offset : offset + 1] = [value]
        if not lost:
            self._add(sender, False, bytes(data[: cut and int(cut)]))

    def _add(self, sender, is_event, data):
        self.records.append(Record(self.time_ns, self.origin | self.image, sender, is_event, data))

    def _event(self, sender, event):
        is_on_the_wire = isinstance(event, events.Close | events.Hole)
        if self.recorder not in (Recorder.Tcp, Recorder.Unknown) or is_on_the_wire:
            self._add(sender, True, events.encode_event(event))

    def _spawn(self, image, epoch=None, error=None):
        self._on(image)
        self.epochs[self.image] = int(epoch or image)
        self.counts |= {(self.image, sender): 0 for sender in Sender}
        if error:
            self._event(Sender.Coordinator, events.SpawnFailed(*self._authority, b"./agent", error.encode()))
        else:
            self._event(Sender.Coordinator, events.Spawn(*self._authority, 1000 + self.image, b"./agent"))

    def _on(self, image):
        self.image = int(image)

    def _wait(self, seconds):
        self.time_ns += int(float(seconds) * 1e9)

    def _listener(self, count=1, carried="Listener"):
        self._event(Sender.Coordinator, events.Descriptor(int(count), events.Carried[carried]))

    def _close(self, how="Closed"):
        self._event(Sender.Coordinator, events.Close(events.Closing[how]))

    def _hangup(self):
        self._event(Sender.Agent, events.Close())

    def _exit(self, code):
        self._event(Sender.Agent, events.Exit(int(code)))

    def _kill(self, killer="Coordinator"):
        self._event(Sender.Agent, events.Exit(0, 9, events.Killer[killer]))

    def _crash(self):
        self._kill("Other")

    def _unread(self, length=48):
        self._event(Sender.Coordinator, events.Unread(int(length)))

    def _read(self, reached="Last_Frame"):
        self._event(Sender.Coordinator, events.Read(events.Reached[reached]))

    def _unsent(self, kind=None):
        self._event(Sender.Coordinator, events.SendFailed(Kind[kind] if kind else 0))

    def _running(self, image):
        self._on(image)
        self.epochs[self.image] = self.image
        self._event(Sender.Agent, events.Running(*self._authority))

    def _hole(self, sender):
        self._event(Sender[sender], events.Hole(48, b"a lost segment"))

    def _task(self, name, raises=None, cause=None):
        result = TaskResult.raised(b"program_error", raises.encode()) if raises else None
        self._event(
            Sender.Agent, events.Task.of(name.encode(), TaskResult(ExitCause[cause]) if cause else result)
        )

    def _garbled_event(self):
        self._add(Sender.Agent, True, b"\x01\x05\x00")


def story(text, recorder=Recorder.Strace):
    return Story(recorder).tell(text)


def summary(report):
    """Each transaction's phases, then each finding's rule."""
    outcomes = ["|".join(phase.name for phase in each.possible_phases) for each in report.transactions]
    return outcomes, [finding.rule.id for finding in report.findings]


def judged(text, recorder=Recorder.Strace):
    return summary(check_records(story(text, recorder)))
