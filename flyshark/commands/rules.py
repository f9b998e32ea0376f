"""flyshark rules"""

import json

import click

from flyology_scapy.analysis.check.rules import RULES


@click.command("rules")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON array.")
def command(as_json: bool) -> None:
    """List the rules: id, severity, scope and meaning.

    Wireshark's plugin applies those of frame and channel scope; `check` applies all.
    """
    rows = [(rule.id, rule.severity.name, rule.scope.value, rule.summary) for rule in RULES.values()]
    if as_json:
        keys = ("rule", "severity", "scope", "summary")
        click.echo(json.dumps([dict(zip(keys, row, strict=True)) for row in rows], indent=1))
        return
    width = max(map(len, RULES))
    for rule_id, severity, scope, summary in rows:
        click.echo(f"{rule_id:{width}}  {severity:7}  {scope:7}  {summary}")
