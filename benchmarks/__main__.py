"""Run every benchmark, or those named: python -m benchmarks [NAME...]"""

import importlib
import sys
from pathlib import Path

names = sys.argv[1:] or sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)
for name in names:
    module = importlib.import_module(f"benchmarks.bench_{name}")
    print(f"\n### {name}\n\n| path | measured | target | |\n|---|---|---|---|")
    for row in module.run():
        print(row, flush=True)
