"""The architecture's rules: imports go one way, and no module looks inside another's objects."""

import ast
import functools
import graphlib
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "streammetrics"
LAYERS = ["formulas", "core", "accumulators", "streams", "alerts", "io", "render"]
LAYERS += ["integrations", "monitor", "cli"]
FILES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts): file
    for file in sorted(PACKAGE.rglob("*.py"))
}
NAMED_TUPLE = {"_replace", "_asdict", "_fields", "_make"}


@functools.cache
def list_nodes(module):
    return [*ast.walk(ast.parse(FILES[module].read_text("utf-8")))]


def nodes(kind):
    for module in FILES:
        yield from ((module, node) for node in list_nodes(module) if isinstance(node, kind))


def imports():
    """Those inside functions, and those for type checking, count too."""
    for module, node in nodes(ast.ImportFrom):
        path = node.module.split(".") if node.module else []
        if node.level:
            path = module.split(".")[: -node.level] + path
        elif path.pop(0) != "streammetrics":
            continue
        for alias in node.names:
            places = ([*path, alias.name], [*path, alias.name, "__init__"], path)
            found = next((name for name in map(".".join, places) if name in FILES), None)
            target = found or ".".join([*path, "__init__"])
            shows_itself = module == "core.report" and target.startswith("render.")
            if "__init__" not in (module, target) and not shows_itself:
                yield module, target


def test_imports_follow_the_layers():
    def rank(module):
        folder = module.split(".")[0]
        return LAYERS.index(folder) if folder in LAYERS else len(LAYERS)

    assert {
        (module, target) for module, target in imports() if rank(target) > rank(module)
    } == set()


def test_no_file_imports_itself_by_way_of_others():
    graph = graphlib.TopologicalSorter()
    for module, target in imports():
        graph.add(module, target)
    assert len(list(graph.static_order())) > len(LAYERS)  # a cycle raises, and names its files


def test_no_module_reads_anothers_private_names():
    def is_own(node):
        return ast.unparse(node.value) in ("self", "cls", "super()")

    own = {(module, node.attr) for module, node in nodes(ast.Attribute) if is_own(node)}
    own |= {(module, node.name) for module, node in nodes(ast.FunctionDef)}
    # Numba has no public way to replace a cache, put off compiling, or look inside an intrinsic.
    own |= {("formulas.jit", name) for name in ("_cache", "_compile_for_args", "_getvalue")}
    own |= {("formulas.kernel_cache", name) for name in ("_Intrinsic", "_ctor_kwargs", "_defn")}
    own |= {("formulas.jit", "_compilation_chain_init_hook")}
    own |= {("formulas.kernel_cache", "_get_module_for_linking")}
    read = {(module, node.attr) for module, node in nodes(ast.Attribute)}
    read |= {(module, node.name) for module, node in nodes(ast.alias)}
    private = {
        (module, name) for module, name in read - own if name[0] == "_" and name[-2:] != "__"
    }
    assert sorted(each for each in private if each[1] not in NAMED_TUPLE) == []


def test_no_module_asks_what_class_a_state_is():
    bases = {node.name: {*map(ast.unparse, node.bases)} for _, node in nodes(ast.ClassDef)}
    kinds = {"Accumulator", "LabelJoin"}
    for _ in bases:
        kinds |= {name for name, own in bases.items() if own & kinds}
    kinds |= {base for name in kinds for base in bases[name] if base in bases}
    kinds -= {"Accumulator", "Summary"}

    def names_a_kind(node):
        words = (getattr(each, "id", getattr(each, "attr", "")) for each in ast.walk(node))
        return not kinds.isdisjoint(words)

    asked = [
        *(
            (module, node)
            for module, node in nodes(ast.Call)
            if ast.unparse(node.func) in ("isinstance", "issubclass") and names_a_kind(node.args[1])
        ),
        *(
            (module, node)
            for module, node in nodes(ast.Compare)
            if "type(" in ast.unparse(node) and names_a_kind(node)
        ),
        *(
            (module, node)
            for module, node in nodes(ast.Constant)
            if node.value in kinds and not module.endswith("__init__")
        ),
    ]
    assert [f"{module}: {ast.unparse(node)}" for module, node in asked] == []


def test_only_what_is_used_is_imported():
    code = """
import sys, streammetrics as sm
assert "numpy" not in sys.modules
sm.BinaryMetrics().update_many([0, 1], [0.2, 0.7])
assert not {"pyarrow", "pandas", "duckdb", "rich", "matplotlib"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
