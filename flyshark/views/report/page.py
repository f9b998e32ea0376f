"""Check captures, and fill in the page."""

from base64 import b64encode
from collections import defaultdict
from contextlib import closing
from datetime import UTC, datetime
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from flyology_scapy.analysis.check.checking import Reading
from flyology_scapy.analysis.check.results import Finding
from flyology_scapy.analysis.check.rules import Severity
from flyology_scapy.capture.pcap.packets import NANOSECONDS
from flyology_scapy.files import StrPath, replacing
from flyology_scapy.protocol.policy import Phase
from flyology_scapy.text import counted, printable, shown
from flyshark.views import wording
from flyshark.views.archive import Archive
from flyshark.views.excerpt import excerpts
from flyshark.views.inference import Inference
from flyshark.views.report.diagram import Diagram
from flyshark.views.report.packets import clipped, packets_at
from flyshark.views.report.survey import Survey

DRAWN = 20  # transactions


def write_report(
    *paths: StrPath, output: StrPath, upgrade: int | None = None, reading: Reading = iter
) -> Survey:
    """Write the report on captures or strace logs, merged by time. `-` is stdin, or stdout.

    Raises FlysharkError if there is nothing to judge. A file that is cut short is reported up to the cut,
    and the result has `damage`.
    """
    archive = Archive(*paths, upgrade=upgrade, reading=reading)
    with closing(archive.spool), replacing(output, paths) as file:
        survey = Survey(archive.checking)
        if not archive.checking.has_verdict:
            archive.checking.require_judged()
        file.write(_page(archive, survey).encode())
    return survey


def _page(archive: Archive, survey: Survey) -> str:
    findings: dict[int, list[Finding]] = defaultdict(list)
    for finding in survey.findings:
        findings[finding.place.order].append(finding)
    drawn = {
        excerpt: excerpt.drawn(findings).tolist()
        for excerpt in excerpts(archive, survey.transactions[:DRAWN])
    }
    inference = Inference(archive)
    for excerpt in drawn:
        inference.complete(excerpt)
    in_diagrams = {order for orders in drawn.values() for order in orders}
    cited = {*findings, *(each.decided.order for each in survey.transactions)}
    packets = packets_at(archive, in_diagrams | cited)
    diagrams = [Diagram(excerpt, [packets[o] for o in orders], findings) for excerpt, orders in drawn.items()]

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(printable=printable, shown=shown, counted=counted, clipped=clipped)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    assets = files(__package__) / "templates"
    script = (assets / "report.js").read_text("utf-8")
    return environment.get_template("report.html").render(
        survey=survey,
        upgrade=archive.checking.upgrade,
        diagrams=diagrams,
        findings_at=findings,
        anchored=set(),
        loose=[packets[order] for order in sorted(cited - in_diagrams)],
        packets={order + 1: packet.as_json() for order, packet in packets.items()},
        began=_date(archive.capture.first_time_ns),
        where=lambda place: wording.where(place, survey.names),
        wording=wording,
        Phase=Phase,
        Severity=Severity,
        style=(assets / "report.css").read_text("utf-8"),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )


def _date(time_ns: int) -> str:
    """Empty for a clock that does not count from 1970: none, a time of day, or the simulator's."""
    moment = datetime.fromtimestamp(max(time_ns, 0) // NANOSECONDS, UTC)
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC" if moment.year > 1970 else ""
