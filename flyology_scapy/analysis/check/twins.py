"""Coordinators that share a process or an address, and an id too. Which of them begins an upgrade?

Their ids tell only until they draw level. A promotion does tell, since it drains its own coordinator's image.
So their records wait here, long enough to see that.
"""

from collections import deque
from collections.abc import Callable, Mapping

from flyology_scapy.analysis.check import rules
from flyology_scapy.analysis.check.followed import Followed, Key, Sighting
from flyology_scapy.analysis.check.judgement import Judgement
from flyology_scapy.analysis.check.rules import Severity
from flyology_scapy.errors import FlysharkError
from flyology_scapy.protocol.wire import KIND_OFFSET, Kind

LOOK_AHEAD = 200  # records


class Twins:
    def __init__(self, routes: Mapping[int, Followed], take: Callable[[Sighting], None]) -> None:
        self.waiting: dict[Key, deque[Sighting]] = {}
        self._routes, self._take = routes, take
        self._started: dict[int, Key] = {}  # channels whose start is waiting
        self._guessed: set[Key] = set()

    def hold_start(self, key: Key, sighting: Sighting) -> None:
        self._started[sighting.record.channel] = key
        self._hold(key, sighting)

    def key_of(self, channel: int) -> Key | None:
        """The coordinator that a channel belongs to, even if its start is still in line."""
        followed = self._routes.get(channel)
        return self._started.get(channel) or (followed.key if followed else None)

    def holds(self, sighting: Sighting) -> bool:
        """Whether the record is one of theirs. If so, it has been put in line."""
        known = self.key_of(sighting.record.channel)
        if (key := known or sighting.claimed_key) and key in self.waiting:
            (self._hold if known else self.hold_start)(key, sighting)
        return key in self.waiting

    def _hold(self, key: Key, sighting: Sighting) -> None:
        line = self.waiting.setdefault(key, deque())
        line.append(sighting)
        if len(line) > LOOK_AHEAD:
            self._release(line)

    def _release(self, line: deque[Sighting]) -> None:
        self._take(sighting := line.popleft())
        if sighting.record.channel in self._routes:
            self._started.pop(sighting.record.channel, None)

    def release_all(self) -> None:
        for line in self.waiting.values():
            while line:
                self._release(line)

    def owner(self, twins: list[Followed], upgrade: int, start: Sighting) -> Followed | None:
        """Of this upgrade, or None if it continues none of them."""
        key, due = twins[0].key, [each for each in twins if each.latest_upgrade + 1 == upgrade]
        if len(due) <= 1 and key not in self._guessed:
            return due[0] if due else None
        if (drained := self._drained_by(key, start.record.channel)) in twins:
            return drained
        if len(due) > 1:
            self._guessed.add(key)
        return max(
            due[::-1],
            key=lambda each: (len(each.live_images()) < 2, each.file == start.record.file),
            default=None,
        )

    def _drained_by(self, key: Key, channel: int) -> Followed | None:
        """The coordinator of the first image that is drained once this one has acknowledged its promotion."""
        due = [(Kind.Promote_Message, True), (Kind.Acknowledgment, True), (Kind.Drain_Message, False)]
        for record, _, _ in self.waiting.get(key, ()):
            kind = 0 if record.is_event else int.from_bytes(record.data[KIND_OFFSET : KIND_OFFSET + 1])
            if (kind, record.channel == channel) == due[0]:
                del due[0]
                if not due:
                    return self._routes.get(record.channel)
        return None

    def require_fit(self, key: Key, judgement: Judgement) -> None:
        """A wrong guess of ours must not pass for a peer's fault."""
        if key in self._guessed and any(
            note.rule.severity is Severity.error or note.rule in (rules.HOLE, rules.LOSS_OR_VIOLATION)
            for note in judgement.notes
        ):
            raise FlysharkError(
                f"several coordinators share the id {key[1]}, and the capture does not show whose each "
                "upgrade is; give them different ids, or check each one's capture by itself"
            )
