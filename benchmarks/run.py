"""Print the tables of docs/benchmarks.md."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.measuring import Bench
from benchmarks.survey import calls, commands, inputs
from benchmarks.targets import growth, targets

TABLES = {table.__name__: table for table in (targets, growth, inputs, commands, calls)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("--table", action="append", choices=TABLES, help="only this one; may be repeated")
    parser.add_argument("--frames", type=int, default=1_000_000, help="the size of a large input")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the inputs here, for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.table or TABLES:
            rows = TABLES[name](Bench(folder, options.frames))
            heading = next(rows)
            print(f"\n| {' | '.join(heading)} |\n{'| --- ' * len(heading)}|")
            for row in rows:
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
