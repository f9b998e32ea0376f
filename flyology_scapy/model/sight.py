"""What each recorder sees of the model's steps. Nothing else in a verdict names a recorder."""

from typing import NamedTuple

from flyology_scapy.model.recorders import Recorder
from flyology_scapy.model.state import LATEST, UNSEEN
from flyology_scapy.model.steps import Deed


class Abilities(NamedTuple):
    """`sees` has the deeds that always leave a record. Any other deed may leave one, or not."""

    sees: frozenset[Deed]
    blind_spot: str = ""  # said where it leaves a doubt
    unseen_failures: str = ""  # said with a verdict of OK
    may_be_filtered: bool = False  # it sees closes, handoffs and processes only once it has shown some
    notes_all_unread: bool = False  # a command or a close with no Unread event found nothing unread
    is_inside_images: bool = False  # it sees nothing of some images, and the coordinator's steps late
    notes_all_holes: bool = False  # no frame goes missing without a Hole event
    takes_close_for_exit: bool = False


_FRAMES = frozenset({Deed.Command, Deed.Reply})
_PROCESSES = frozenset({Deed.Spawn, Deed.Spawn_Failure, Deed.Kill, Deed.Finish, Deed.Die})
_TRACED = _FRAMES | _PROCESSES | {Deed.Handoff, Deed.Close, Deed.Crash}

ABILITIES = {
    Recorder.Trace: Abilities(_TRACED | {Deed.Send_Failure, Deed.Read_End}, may_be_filtered=True),
    Recorder.Strace: Abilities(_TRACED, may_be_filtered=True, notes_all_unread=True),
    Recorder.Model: Abilities(_TRACED, notes_all_unread=True),
    Recorder.Tap: Abilities(
        _FRAMES | _PROCESSES | {Deed.Handoff},
        "a tap cannot see who killed an image, most of what the coordinator read, or an image with no tap",
        is_inside_images=True,
    ),
    Recorder.Tcp: Abilities(
        _FRAMES | {Deed.Close},
        "TCP shows no exit status, no kill, and nothing of what the coordinator read",
        "TCP shows no exit status, so an image that drained and hung up is taken to have exited with 0",
        notes_all_holes=True,
        takes_close_for_exit=True,
    ),
    Recorder.Unknown: Abilities(
        _FRAMES,
        "bare frames show no exit, no kill, and nothing of what the coordinator read",
        "bare frames show no process, so an image that died without a word would not be seen",
    ),
}
FILTERABLE = frozenset({Deed.Close, Deed.Handoff})


class Sight(NamedTuple):
    """One recorder's view of one stretch of a capture."""

    recorder: Recorder
    filtered: frozenset[Deed] = frozenset()
    unwatched: frozenset[int] = frozenset()  # images whose processes it does not follow
    misses_upgrade: bool | None = False  # None if no later upgrade id tells

    @property
    def abilities(self) -> Abilities:
        return ABILITIES[self.recorder]

    @property
    def sees_every_start(self) -> bool:
        return self.sees(Deed.Spawn, LATEST) and not self.abilities.is_inside_images

    def shows_replies_when_read(self, image: int) -> bool:
        """A tracer that does not follow the image sees its frames only in the coordinator's reads."""
        return self.abilities.may_be_filtered and image in self.unwatched

    def sees(self, deed: Deed, image: int) -> bool:
        abilities = ABILITIES[self.recorder]
        if image == UNSEEN:
            return deed in _FRAMES and not abilities.is_inside_images
        is_unwatched = deed in _PROCESSES and image in self.unwatched
        return deed in abilities.sees and deed not in self.filtered and not is_unwatched
