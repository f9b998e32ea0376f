"""Scapy layers for frames, events and capture files. Importing this teaches Scapy link type 252."""

from flyology_scapy.layers.capture import ExportedPDU, FlyologyTags, from_record, to_record
from flyology_scapy.layers.events import (
    FlyologyCall,
    FlyologyClose,
    FlyologyDescriptor,
    FlyologyEvent,
    FlyologyExit,
    FlyologyHole,
    FlyologyRead,
    FlyologyReturn,
    FlyologyRunning,
    FlyologySendFailed,
    FlyologySpawn,
    FlyologySpawnFailed,
    FlyologyTask,
    FlyologyUnread,
)
from flyology_scapy.layers.frames import (
    Flyology,
    FlyologyCompensation,
    FlyologyFailure,
    FlyologyMoreFrames,
    FlyologyProof,
    FlyologyProvision,
    frames_of,
)
from flyology_scapy.layers.tcp import FlyologySession, bind_tcp

__all__ = [
    "ExportedPDU",
    "Flyology",
    "FlyologyCall",
    "FlyologyClose",
    "FlyologyCompensation",
    "FlyologyDescriptor",
    "FlyologyEvent",
    "FlyologyExit",
    "FlyologyFailure",
    "FlyologyHole",
    "FlyologyMoreFrames",
    "FlyologyProof",
    "FlyologyProvision",
    "FlyologyRead",
    "FlyologyReturn",
    "FlyologyRunning",
    "FlyologySendFailed",
    "FlyologySession",
    "FlyologySpawn",
    "FlyologySpawnFailed",
    "FlyologyTags",
    "FlyologyTask",
    "FlyologyUnread",
    "bind_tcp",
    "frames_of",
    "from_record",
    "to_record",
]
