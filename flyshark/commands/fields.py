"""flyshark fields"""

import json

import click

from flyology_scapy.analysis.dissection.fields import FIELDS, Field, Type


def _type_of(field: Field) -> str:
    return f"uint{8 * field.size}" if field.type is Type.unsigned else field.type.value


def _values_of(field: Field) -> dict[str, int]:
    return {member.name: member.value for member in field.names or ()}


@click.command("fields")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def command(as_json: bool) -> int:
    """List the fields of -e and -Y, with the names of their values. Wireshark's plugin has the same.

    \b
    Example:
      flyshark fields | grep phase
    """
    if as_json:
        listed = [
            {"name": field.name, "type": _type_of(field), "title": field.title, "values": _values_of(field)}
            for field in FIELDS.values()
        ]
        click.echo(json.dumps(listed, indent=2))
        return 0
    width = max(map(len, FIELDS))
    for field in FIELDS.values():
        values = ", ".join(f"{value} {name}" for name, value in _values_of(field).items())
        click.echo(f"{field.name:{width}}  {_type_of(field):13}  {field.title}{values and ': '}{values}")
    return 0
