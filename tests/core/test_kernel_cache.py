"""Cached machine code follows its sources, and a cache that fails only costs a compilation."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from streammetrics.formulas.jit import kernel

PACKAGE = Path(__file__).parents[2] / "streammetrics"
# Each kernel reaches into another file by a different route.
SOURCES = {
    "constants.py": """
import numpy as np
from typing import NamedTuple
NAMED = 101
ATTRIBUTE = 102
INDIRECT = 103
TABLE = np.array([104])
class Pair(NamedTuple):
    left: int; right: int
""",
    "parts.py": """
from numba import types
from numba.extending import intrinsic
from .constants import INDIRECT
from .formulas.jit import jitable, kernel, step
@kernel()
def a_kernel(): return 105
@step()
def a_step(): return INDIRECT
@step()
def with_default(value=106): return value
@jitable()
def plain(): return 107
def make(value):
    def generate(context, builder, signature, arguments):
        return context.get_constant(types.int64, value)
    return intrinsic(lambda typing_context: (types.int64(), generate))
an_intrinsic = make(108)
""",
    "callers.py": """
from . import constants, parts
from .constants import NAMED, TABLE
from .formulas.jit import kernel
from .parts import a_kernel, an_intrinsic, plain, with_default
@kernel()
def named(): return NAMED
@kernel()
def attribute(): return constants.ATTRIBUTE
@kernel()
def indirect(): return parts.a_step()
@kernel()
def table(): return TABLE[0]
@kernel()
def callee(): return a_kernel()
@kernel()
def default(): return with_default()
@kernel()
def jitted(): return plain()
@kernel()
def generated(): return an_intrinsic()
@kernel()
def field(pair): return pair.left
""",
}
ROUTES = ["named", "attribute", "indirect", "table", "callee", "default", "jitted", "generated"]
CALL = """
from streammetrics import callers, constants
def call(name):
    kernel = getattr(callers, name)
    value = kernel(constants.Pair(left=1, right=2)) if name == "field" else kernel()
    return value, "cached" if kernel.stats.cache_hits else "compiled"
"""
STAMPS = """
import importlib, pathlib
from numba.core.dispatcher import Dispatcher
from streammetrics.formulas.kernel_cache import stamp
answer = {}
for file in pathlib.Path("streammetrics").rglob("*.py"):
    if "jit import" in file.read_text("utf-8"):
        module = importlib.import_module(".".join(file.with_suffix("").parts))
        for name, value in vars(module).items():
            if isinstance(value, Dispatcher):
                answer[f"{value.__module__}.{name}"] = stamp(value).hex()
"""


class Copy:
    """A copy of the package, which can be edited and run."""

    def __init__(self, root):
        self.root, self.package = root, root / "streammetrics"
        shutil.copytree(PACKAGE, self.package, ignore=shutil.ignore_patterns("__pycache__"))
        for name, source in SOURCES.items():
            (self.package / name).write_text(source)

    def edit(self, name, old, new):
        """Keep the file's time, as some installers do."""
        file = self.package / name
        text, before = file.read_text("utf-8"), file.stat()
        assert old in text
        file.write_text(text.replace(old, new), "utf-8")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    def run(self, code):
        environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
        environment |= {"PYTHONPATH": str(self.root), "PYTHONHASHSEED": "random"}
        command = [sys.executable, "-B", "-c", f"{code}\nimport json; print(json.dumps(answer))"]
        done = subprocess.run(command, cwd=self.root, env=environment, capture_output=True)
        assert (done.returncode, done.stderr.decode()) == (0, "")
        return json.loads(done.stdout)

    def call(self, *names, first=""):
        return self.run(f"{CALL}\n{first}\nanswer = [call(name) for name in {names}]")

    def cached(self, name):
        (file,) = self.package.glob(f"__pycache__/callers.{name}-*")
        return file


@pytest.fixture
def copy(tmp_path):
    return Copy(tmp_path)


def test_a_change_in_another_file_is_compiled_in(copy):
    assert copy.call(*ROUTES, "field") == [[n, "compiled"] for n in [*range(101, 109), 1]]
    for file in copy.package.rglob("*.py"):
        os.utime(file, (1e9, 1e9))
    copy.edit("constants.py", "class Pair", "UNUSED = 0\nclass Pair")
    assert copy.call(*ROUTES, "field") == [[n, "cached"] for n in [*range(101, 109), 1]]
    copy.edit("constants.py", "10", "20")
    copy.edit("constants.py", "left: int; right: int", "right: int; left: int")
    copy.edit("parts.py", "10", "20")
    assert copy.call(*ROUTES, "field") == [[n, "compiled"] for n in [*range(201, 209), 1]]


def test_a_kernel_that_was_loaded_links_into_one_that_is_compiled(copy):
    first = "from streammetrics.parts import a_kernel; a_kernel()"
    assert copy.run(f"{first}; answer = None") is None
    assert copy.call("callee", first=f"{first}; assert a_kernel.stats.cache_hits") == [
        [105, "compiled"]
    ]
    assert copy.call("callee") == [[105, "cached"]]


def test_stamps_follow_only_what_is_compiled_in(copy):
    before = copy.run(STAMPS)
    for name in ["accumulators/binary.py", "monitor/engine.py", "io/job.py", "core/columns.py"]:
        with (copy.package / name).open("a") as file:
            file.write("\nUNRELATED = 1\n")
    assert copy.run(STAMPS) == before
    copy.edit("formulas/jit.py", "(0, 3, 1)", "(0, 2, 1)")  # inside an intrinsic
    copy.edit("parts.py", "@jitable()", "@jitable(fastmath=True)")
    copy.edit("parts.py", "@step()", "@step(fastmath=True)")
    after = copy.run(STAMPS)
    changed = {
        name.removeprefix("streammetrics.") for name in before if before[name] != after[name]
    }
    assert {"core.accumulate.accumulate", "callers.jitted", "callers.indirect"} <= changed
    assert not {"callers.named", "callers.callee", "core.keys.score_of"} & changed


def test_an_upgrade_under_a_running_process_leaves_no_stale_code(copy):
    upgrade = "f = open(constants.__file__, 'a'); f.write('NAMED = 201'); f.close()"
    assert copy.call("named", first=upgrade) == [[101, "compiled"]]
    assert copy.call("named") == [[201, "compiled"]]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_costs_only_a_compilation(copy):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    copy.call("named")
    copy.edit("constants.py", "101", "201")
    assert copy.call("named", first=full) == [[201, "compiled"]]
    assert copy.cached("named").suffix == ".nbc"  # and no half-written file beside it
    assert copy.call("named") == [[201, "compiled"]]


def test_a_folder_that_stops_being_writable_costs_only_a_compilation(copy):
    # Permissions would not stop root, but a file in the folder's place does.
    block = "import os; p = callers.named.stats.cache_path; os.rmdir(p); open(p, 'w').close()"
    assert copy.call("named", first=block) == [[101, "compiled"]]


def test_damaged_files_are_compiled_again(copy):
    names = ROUTES[:4]
    copy.call(*names)
    empty, short, flipped, unreadable = map(copy.cached, names)
    empty.write_bytes(b"")
    short.write_bytes(short.read_bytes()[:500])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 4] ^= 1
    flipped.write_bytes(content)
    unreadable.unlink()
    unreadable.mkdir()
    assert copy.call(*names) == [[n, "compiled"] for n in range(101, 105)]
    assert [how for _, how in copy.call(*names)] == ["cached", "cached", "cached", "compiled"]


def test_a_read_only_folder_is_still_read(tmp_path, monkeypatch):
    def refuse(**options):  # as a read-only disk does, even to root
        raise OSError(30, "Read-only file system")

    def double(number):
        return 2 * number

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assert kernel()(double)(2) == 4
    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    again = kernel()(double)
    assert (again(3), sum(again.stats.cache_hits.values())) == (6, 1)
