"""flyshark check"""

import sys
from collections.abc import Iterable

import click

from flyology_scapy.analysis.check.checking import Checking, Report, Settled, collect
from flyology_scapy.analysis.check.digest import Digest
from flyology_scapy.analysis.check.rules import Severity
from flyology_scapy.capture.source import Capture
from flyology_scapy.text import counted, printable
from flyshark.commands.options import input_files, upgrade_option
from flyshark.views import check_text, wording
from flyshark.views.progress import with_progress


@click.command("check")
@input_files
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--details", is_flag=True, help="With --json, add each transaction's cause and phase timings.")
@click.option("-q", "--quiet", is_flag=True, help="Print only a line of totals.")
@click.option(
    "--fail-on",
    type=click.Choice([severity.name for severity in Severity], case_sensitive=False),
    default=Severity.failure.name,
    show_default=True,
    help="The mildest finding that gives exit status 1.",
)
@click.option(
    "--allow-unfinished", is_flag=True, help="Exit with 0 if the only trouble is an upgrade still under way."
)
@click.option("--expect", metavar="FILE", help="Exit with 1 only if outcomes or rule ids differ from FILE's.")
@click.option("--update", is_flag=True, help="With --expect, write FILE from this result.")
@upgrade_option
def command(
    files: tuple[str, ...],
    as_json: bool,
    details: bool,
    quiet: bool,
    fail_on: str,
    allow_unfinished: bool,
    expect: str | None,
    update: bool,
    upgrade: int | None,
) -> int:
    """Say how each upgrade ended and why, and list every broken rule.

    A FILE is a capture, Flyology over TCP, or an strace log; plain or gzip; `-` is stdin. Several are merged
    by time.

    \b
    Exit status:
      0  OK
      1  UNFINISHED, MAY HAVE FAILED, FAILED or VIOLATION
      2  bad input, or nothing to judge

    \b
    Examples:
      flyshark check upgrade.pcapng
      flyshark check --json --upgrade 7 trace.*
      flyshark check upgrade.pcapng --expect upgrade.expect.json --update
    """
    if update and not expect:
        raise click.UsageError("--update needs --expect FILE")
    checking = Checking(Capture(*files), upgrade, with_progress)
    results: Iterable[Settled] = list(checking) if expect else checking
    if as_json:
        from flyshark.views import check_json

        check_json.write(results, checking.totals, checking.names, details, sys.stdout)
    else:
        _print_text(results, checking, is_brief=quiet or expect is not None)
    checking.require_judged()
    if expect:
        return _compare(collect(checking, results), expect, update, to_stderr=as_json or quiet)
    return int(checking.totals.fails(Severity[fail_on], allow_unfinished))


def _print_text(results: Iterable[Settled], checking: Checking, is_brief: bool) -> None:
    digest, totals = Digest(results, 0 if is_brief else check_text.LISTED), checking.totals
    if not checking.has_verdict:
        return
    if is_brief:
        click.echo(wording.totals_line(totals))
    else:
        click.echo("\n".join(check_text.lines(digest, totals, checking.names)))


def _compare(report: Report, path: str, update: bool, to_stderr: bool) -> int:
    from flyology_scapy.analysis.check.expect import Expectation

    if update:
        Expectation.of(report).save(path, report.names)
        click.echo(f"wrote {printable(path)}", err=True)
        return 0
    differences = Expectation.load(path).differences(report)
    summary = f"{counted(len(differences), 'difference')} from" if differences else "matches"
    for line in (f"{summary} {path}", *(f"  {difference}" for difference in differences)):
        click.echo(printable(line), err=to_stderr)
    return int(bool(differences))
