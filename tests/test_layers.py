"""A folder imports only from the folders before it, and the package imports lightly."""

import ast
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "streammetrics"
LAYERS = ["formulas", "core", "accumulators", "streams", "alerts", "io", "render"]
LAYERS += ["integrations", "monitor", "cli"]


def imported_layers(node, depth):
    if isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom):
        path = (node.module or "").split(".")
        if node.level == depth or (not node.level and path.pop(0) == "streammetrics"):
            yield from path[:1] if any(path) else (alias.name for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from imported_layers(child, depth)


def test_imports_follow_the_layers():
    upward = set()
    for rank, layer in enumerate(LAYERS):
        for file in (PACKAGE / layer).rglob("*.py"):
            name = file.relative_to(PACKAGE)
            imported = imported_layers(ast.parse(file.read_text("utf-8")), len(name.parts))
            upward |= {
                (name.as_posix(), other) for other in imported if other in LAYERS[rank + 1 :]
            }
    assert upward == {("accumulators/report.py", "render")}  # a report shows itself


def test_only_what_is_used_is_imported():
    code = """
import sys, streammetrics as sm
assert "numpy" not in sys.modules
sm.BinaryMetrics().update_many([0, 1], [0.2, 0.7])
assert not {"pyarrow", "pandas", "duckdb", "rich", "matplotlib"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
