"""Which files a name, a glob or a folder stands for."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath

from streammetrics.core.errors import Setting
from streammetrics.io.files import storage
from streammetrics.io.files.table import FileError

STANDARD_INPUT = "-"
DELTA = "Delta Lake"

# A table's folder also holds rows that were deleted or replaced. These files give its format away.
_TABLE_MARKERS = {
    DELTA: "_delta_log",
    "Iceberg": "metadata/*.metadata.json*",
    "Hudi": ".hoodie",
    "Paimon": "schema/schema-[0-9]*",
    "Lance": "_versions/*.manifest",
    "Hive ACID": "[bd][ae][sl][et]*_[0-9][0-9][0-9][0-9][0-9][0-9][0-9]*/bucket_*",
    "DuckLake": "ducklake-*.parquet",
}
# One of these is in every Delta table, and is found with no right to list anything.
_NAMED_MARKERS = ((DELTA, f"_delta_log/{0:020}.json"), (DELTA, "_delta_log/_last_checkpoint"))
# The writers of every table format put a UUID in a data file's name, and none writes text.
_TABLE_FILE = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}(?![^/\\]*\.(csv|tsv|txt|json))[^/\\]*$"
)
_STREAM_LOG = "_spark_metadata"
# Spark's rule for markers, checksums and unfinished output, and Hadoop's for unfinished copies.
_HIDDEN = re.compile(r"\..*|_[^=]*|.*(\._COPYING_|_\$folder\$)")
_MAY_BE_HIDDEN = re.compile(r"(^|[/\\])[._]|[_$]$|[_$][/\\]")


def expand(patterns: Iterable[str]) -> list[str]:
    """The files and Delta tables that names, globs and folders stand for, each once."""
    files: dict[str, str] = {}
    for pattern in map(storage.locate, patterns):
        if pattern == STANDARD_INPUT or storage.exists(pattern):
            matches = [pattern]
        else:
            matches = [path for path in storage.match(pattern) if _is_meant(path, pattern)]
        if not (found := _keep_committed([f for path in matches for f in _files_under(path)])):
            raise FileError(f"No file matches {pattern}.")
        for file in found:
            files.setdefault(storage.resolve(file), file)
    paths = list(files.values())
    check_outside_tables(paths, are_plain=True)  # a doubt waits for the options of reading
    _check_finished(paths)
    return paths


def table_format(path: str) -> str | None:
    """The table format of a folder that is a table's top one."""
    return _folder_format(path) if storage.is_folder(path) else None


def _folder_format(folder: str) -> str | None:
    markers = _TABLE_MARKERS.items() if storage.can_list(folder) else _NAMED_MARKERS
    return next((name for name, marker in markers if storage.contains(folder, marker)), None)


def check_outside_tables(paths: Sequence[str], are_plain: bool = False) -> list[str]:
    """Refuse a table's own files, since only its log says which of their rows count.

    Where that cannot be ruled out, files that are named as a table's are refused too, unless the
    user says that they `are_plain`. Others get a note.
    """
    notes = []
    for folder, path in _folders_above(paths):
        if (name := _folder_format(folder)) == DELTA:
            raise FileError(
                f"{path} is inside a Delta table, whose files may hold deleted rows. Give the "
                f"table's folder, {folder}, and choose any partition with "
                + Setting("`where`")
                + "."
            )
        if name is not None:
            raise _unreadable_table_error(folder, name)
        if not are_plain and not storage.can_list(folder) and _would_be_table(folder, path):
            for file in filter(_TABLE_FILE.search, paths):
                if folder in storage.parents(file):
                    raise FileError(
                        f"{file} is named like a file of a Delta or Iceberg table, which may hold "
                        f"deleted rows, and {folder} may not be listed to find out. With access "
                        "to that folder, give it and choose any partition with "
                        + Setting("`where`") + ". If it is no table, give "
                        + Setting("plain_files") + "."
                    )  # fmt: skip
            notes.append(
                f"{folder} may not be listed, so its files were taken as they are. If it is a "
                "table, such as Delta's, they may hold deleted rows."
            )
    return notes[:1]


def _would_be_table(folder: str, path: str) -> bool:
    """Only partitions lie between a table's top folder and its files."""
    above = (up for up in storage.parents(path) if "=" not in os.path.basename(up))
    return folder == next(above, None) and table_format(path) is None


def _unreadable_table_error(folder: str, name: str) -> FileError:
    return FileError(
        f"{folder} is a table in the {name} format, which cannot be read: its files may hold "
        "deleted rows. Export it to Parquet, or evaluate it in Spark."
    )


def _folders_above(paths: Iterable[str]) -> Iterable[tuple[str, str]]:
    """Each folder that holds any of these at some depth, with one that it holds."""
    files = (path for path in paths if path != STANDARD_INPUT)
    above = (
        (up, path) for path in storage.one_of_each_folder(files) for up in storage.parents(path)
    )
    return {storage.resolve(up): (up, path) for up, path in above}.values()


def _is_meant(path: str, pattern: str) -> bool:
    """A wildcard passes over hidden names, but `*.csv` does ask for `_old.csv`."""
    if not _MAY_BE_HIDDEN.search(path):
        return True
    *_, last = steps = PurePath(os.path.expanduser(pattern)).parts
    *folders, name = PurePath(path).parts or (path,)
    spelt = [step for step in steps if _HIDDEN.fullmatch(step)]
    names = folders if PurePath(last).suffix.strip(".*") else [*folders, name]
    hidden = filter(_HIDDEN.fullmatch, names)
    return all(any(fnmatchcase(name, step) for step in spelt) for name in hidden)


def _check_finished(paths: list[str]) -> None:
    """A shell expands a glob by itself, and then Spark's unfinished files look asked for."""
    unfinished = [path for path in paths if re.search(r"(^|[/\\])_temporary([/\\]|$)", path)]
    if 0 < len(unfinished) < len(paths):
        raise FileError(
            f"{unfinished[0]} is unfinished output, whose rows may be in the other files too. "
            "Give the folder, or put the glob in quotes."
        )


def _files_under(path: str, above: frozenset[str] = frozenset()) -> Iterator[str]:
    if path == STANDARD_INPUT or not storage.is_folder(path):
        yield path
    elif (name := _folder_format(path)) is not None:
        if name != DELTA:
            raise _unreadable_table_error(path, name)
        yield path
    elif (real := storage.resolve(path)) not in above:  # or it links to a folder that holds it
        children = list(storage.list_folder(path))
        shown = [child for child in children if not _HIDDEN.fullmatch(child)]
        _check_hidden(path, sorted({*children} - {*shown}), shown)
        for child in shown:
            yield from _files_under(storage.join(path, child), above | {real})


def _check_hidden(folder: str, hidden: list[str], shown: list[str]) -> None:
    """`_june.csv` beside `may.csv` may be data or not. Beside Spark's own files it is not."""
    suffixes = {PurePath(name).suffix for name in shown if not name.startswith("part-")} - {""}
    for name in hidden:
        if name.startswith("_") and (suffix := PurePath(name).suffix) in suffixes:
            raise FileError(
                f"{os.path.join(folder, name)} is named like the other files, but a leading _ "
                f"often marks one to pass over. To read it too, give "
                f"{os.path.join(folder, '*' + suffix)!r}. To leave it out, give "
                f"{os.path.join(folder, '[!_]*')!r}."
            )


def _keep_committed(paths: list[str]) -> list[str]:
    """A Spark stream leaves the files of failed tasks beside those that its log lists."""
    for folder, _ in _folders_above(paths):
        if storage.can_list(folder) and storage.contains(folder, _STREAM_LOG):
            committed = set(_read_stream_log(storage.join(folder, _STREAM_LOG)))
            paths = [
                path
                for path in paths
                if not (name := os.path.basename(path)).startswith("part-")
                or name in committed
                or folder not in storage.parents(path)
            ]
    return paths


def _read_stream_log(log: str) -> Iterator[str]:
    """Each of its files has a line with a version, and then a JSON object for each data file."""
    for name in filter(re.compile(r"\d+(\.compact)?").fullmatch, storage.list_folder(log)):
        try:
            with storage.open_file(storage.join(log, name)) as file:
                entries = map(json.loads, file.read().splitlines()[1:])
                yield from (os.path.basename(entry["path"]) for entry in entries)
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise FileError(f"{log}: Its file {name} cannot be read as Spark's log.") from error
