"""The entry point: find the command, and turn every expected failure into one line and an exit status."""

import gc
import os
import sys
from importlib import import_module

import click

from flyology_scapy.errors import FlysharkError
from flyology_scapy.text import printable

EXIT_UNUSABLE = 2
EXIT_INTERRUPTED = 130
EXIT_CLOSED_PIPE = 141

READING = "Read captures"
# Listed here so that `--help` imports no command.
COMMANDS = {
    READING: {
        "demo": "Check a real recording, simulate a faulty upgrade, write a report.",
        "check": "Say how each upgrade ended, and which rules were broken.",
        "dissect": "List or decode packets, as tshark does.",
        "view": "Browse a capture in the terminal.",
        "report": "Write a one-file HTML report.",
        "convert": "Write any input in the capture format.",
        "decode": "Classify frames given as hex.",
        "fields": "List the fields.",
        "rules": "List the rules.",
        "wireshark": "Find, install or remove the Wireshark plugin.",
    },
    "Record": {
        "trace": "Record a whole coordinator, through strace.",
        "tap": "Record by standing in as the image.",
    },
    "Simulate": {
        "simulate": "Run a scenario on virtual time.",
        "explore": "Search random faulty deployments for broken invariants.",
        "replay": "Play a capture through the simulator, or at a real peer.",
    },
    "Test real processes": {
        "run": "Act out a scenario with our coordinator and your agent.",
        "agent": "Be an agent, for any coordinator.",
        "conform": "Run the conformance suite on an agent.",
        "fuzz": "Fuzz an agent or a coordinator against the model.",
    },
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for section in COMMANDS.values() for name in section]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"flyshark.commands.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl(list(section.items()))


@click.group(
    cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="flyology-scapy", prog_name="flyshark")
def flyshark() -> None:
    """Analyze, simulate and fuzz Flyology's process upgrades.

    Exit status: 0 nothing wrong; 1 a violation, divergence or finding; 2 bad usage or unreadable input.
    """


def _complain(message: str) -> int:
    click.echo(f"flyshark: {printable(message)}", err=True)
    return EXIT_UNUSABLE


def _drop_unwritten_output() -> None:
    # Python flushes stdout again as it exits, and would report the same failure with a traceback.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def run(arguments: list[str]) -> int:
    """Run a command. Its callback returns the exit status, or None for 0."""
    try:
        try:
            with flyshark.make_context("flyshark", arguments) as context:
                status = flyshark.invoke(context)
        finally:
            sys.stdout.flush()
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return EXIT_UNUSABLE
    except click.UsageError as error:
        hint = f" (see '{error.ctx.command_path} --help')" if error.ctx else ""
        return _complain(" ".join(error.format_message().split()) + hint)
    except (FlysharkError, click.ClickException) as error:
        return _complain(str(error))
    except (KeyboardInterrupt, click.Abort):
        _complain("interrupted")
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        _drop_unwritten_output()
        return EXIT_CLOSED_PIPE
    except OSError as error:
        _drop_unwritten_output()
        return _complain(
            f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
        )
    return status or 0


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(200_000, 100)  # our objects are many and small, and seldom in cycles
    if not COMMANDS[READING].keys().isdisjoint(sys.argv[1:2]):
        # NumPy would start threads that we never use. Other commands hand their environment to user programs.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    status = run(sys.argv[1:])
    gc.freeze()  # spares the last collections, which take longer than a small check
    sys.exit(status)
