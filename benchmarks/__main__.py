"""Run every benchmark, or those named. With --save, put the figures in docs/benchmarks.md."""

import argparse
import compileall
import importlib
import os
import subprocess
import sys
from pathlib import Path

import streammetrics
from benchmarks import page

NAMES = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)


def run(name, save):
    # As an installer leaves it, and the peers. Python may have been told to write no bytecode.
    compileall.compile_dir(Path(streammetrics.__file__).parent, quiet=1)
    module = importlib.import_module(f"benchmarks.bench_{name}")
    print(f"\n## {name}\n\n{page.TABLE_HEAD}")
    rows = []
    for row in module.run():
        print(row, flush=True)
        rows.append(row)
    if save:
        page.save(name, module.__doc__, rows)


if __name__ == "__main__":
    os.environ.setdefault("STREAMMETRICS_INTERPRET_SECONDS", "0")  # warm-ups must compile
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names).difference(NAMES):
        parser.error(f"no benchmark is called {min(unknown)}; choose from {', '.join(NAMES)}")
    if len(options.names) == 1:
        run(options.names[0], options.save)
    else:  # a process each, so that one's threads and memory do not weigh on the next
        command = [sys.executable, "-m", "benchmarks", *["--save"] * options.save]
        sys.exit(max(subprocess.call([*command, name]) for name in options.names or NAMES))
