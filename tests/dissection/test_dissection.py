"""The library's fields, against Flyology's recordings and the checker."""

import pytest

from flyology_scapy.analysis.dissection import Dissection, Replies, details, summaries, tracker
from flyology_scapy.analysis.dissection.fields import Type
from flyology_scapy.capture.source import Capture
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.protocol.wire import Kind, Status
from tests.analysis.story import CANARY, DRAIN, PROMOTE, SERVING, UPGRADED, story
from tests.support import CAPTURES, recording
from tests.wireshark import inputs


def dissected(tmp_path, records, **options):
    (batch,) = Dissection(inputs.write(tmp_path / "story.pcapng", records), **options)
    return batch


def by_row(batch, name):
    return dict(zip(*(part.tolist() for part in batch.column(name)), strict=True))


def test_fields_are_what_flyology_decoded(tmp_path):
    vectors = recording("vectors.jsonl")
    batches = list(Dissection(inputs.write(tmp_path / "vectors.pcapng", inputs.apart(inputs.vectors()))))

    def values(name):
        return {
            b.indices[row]: value for b in batches for row, value in by_row(b, f"flyology.{name}").items()
        }

    assert values("status") == {row: Status[v["decode"]] for row, v in enumerate(vectors)}
    for name in ("coordinator", "upgrade", "candidate", "sequence", "length"):
        assert values(name).items() >= {(row, v[name]) for row, v in enumerate(vectors) if name in v}
    assert values("payload_status") == {
        row: Status[v["payload"]["result"]] for row, v in enumerate(vectors) if "payload" in v
    }


@pytest.mark.parametrize(
    ("text", "phase"),
    [
        (SERVING, Phase.Completed),
        (f"{SERVING}; spawn 2; {PROMOTE}", Phase.Draining_Previous),
        (f"{UPGRADED}; on 2; task server", Phase.Completed),
        (f"{SERVING}; spawn 2; {PROMOTE}; on 1; Drain; crash; on 2; task server", Phase.Rollback_Required),
        (f"{SERVING}; spawn 2; {PROMOTE}; on 1; {DRAIN}", Phase.Completed),
        (f"spawn 1; {CANARY}; crash", Phase.Failed),
        (f"spawn 1; {CANARY}; Promote; crash", Phase.Rollback_Required),
        (f"spawn 1; {CANARY}; close; kill", Phase.Canary),
        (f"spawn 1; {CANARY}; Cancel; Revoked; Drained; Compensation", Phase.Cancelled),
        ("spawn 1 error=ENOENT", Phase.Failed),
        ("running 1; running 2; Start seq=4; Ready seq=5", Phase.Canary),
        ("running 1; running 2; Start seq=4; crash", Phase.Failed),
        ("running 1; Drain seq=6", Phase.Completed),
    ],
)
def test_the_phase_at_the_last_packet(tmp_path, text, phase):
    assert dissected(tmp_path, story(text)).column("flyology.phase").values[-1] == phase


def test_a_running_image_has_no_phase_until_a_frame_places_it(tmp_path):
    assert not len(dissected(tmp_path, story("running 1; crash; close")).column("flyology.phase").values)


def test_reads_and_failed_sends_in_the_packet_list(tmp_path):
    batch = dissected(tmp_path, story("spawn 1; read; read End_Of_File; unsent Hello; unsent"))
    assert list(batch.column("_ws.col.Info").values[1:]) == [
        "Read reached=Last_Frame [Starting]",
        "Read reached=End_Of_File [Starting]",
        "Send_Failed kind=Hello [Starting]",
        "Send_Failed [Starting]",
    ]


def test_replies_are_paired_with_their_commands(tmp_path):
    batch = dissected(tmp_path, story(f"spawn 1; {CANARY}; Cancel; Revoked; Drained"), replies=Replies())
    kinds = {row: Kind(kind).name.split("_")[0] for row, kind in by_row(batch, "flyology.kind").items()}
    assert " ".join(f"{kinds[row]}:{kinds[batch.partner(row)]}" for row in kinds) == (
        "Hello:Acknowledgment Acknowledgment:Hello Provision:Prepared Expect:Capability Capability:Expect "
        "Capability:Expect Prepared:Provision Start:Ready Ready:Start Cancel:Admission Admission:Cancel "
        "Drained:Cancel"
    )


def test_each_leaf_points_at_its_own_bytes():
    (batch,) = Dissection(CAPTURES / "simulated" / "worker-raises-in-canary.pcapng")
    readers = {
        Type.unsigned: lambda data: str(int.from_bytes(data)),
        Type.bytes: bytes.hex,
        Type.text: bytes.decode,
    }
    for row in range(len(batch)):
        leaves = [leaf for leaf in details(batch, row)[1].children if leaf.field and not leaf.field.generated]
        data = batch.data(row)
        assert (
            [readers[leaf.field.type](data[leaf.offset :][: leaf.size]) for leaf in leaves]
            == [leaf.value for leaf in leaves]
            != []
        )


def lines_of(path):
    return [line for batch in Dissection(path) for line in summaries(batch)]


def test_neither_batches_nor_remembered_moves_change_an_answer(tmp_path, monkeypatch):
    path = inputs.write(tmp_path / "mutated.pcapng", inputs.apart(inputs.mutated(60, seed=2)))
    whole = lines_of(path)
    monkeypatch.setattr(
        Capture.__init__, "__kwdefaults__", Capture.__init__.__kwdefaults__ | {"chunk_bytes": 3000}
    )
    monkeypatch.setattr("flyology_scapy.analysis.dissection.moves.MAXIMUM_MOVES", 1)
    assert len(list(Dissection(path))) > 20
    assert lines_of(path) == whole


def test_past_the_limit_finished_channels_are_forgotten_first(tmp_path, monkeypatch):
    cancelled = "; ".join(f"spawn {image}; Hello; Failure; close; kill" for image in range(2, 200))
    path = inputs.write(tmp_path / "many.pcapng", story(f"{SERVING}; {cancelled}; on 1; {DRAIN}"))
    whole = lines_of(path)
    monkeypatch.setattr(
        Capture.__init__, "__kwdefaults__", Capture.__init__.__kwdefaults__ | {"chunk_bytes": 3000}
    )
    monkeypatch.setattr(tracker, "MAXIMUM_CHANNELS", 16)
    assert lines_of(path) == whole
