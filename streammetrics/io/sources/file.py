"""A growing file with an event on each line, followed through rotation."""

from __future__ import annotations

import os
import re
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from streammetrics.io.events import Decoder
from streammetrics.io.sources import archives
from streammetrics.io.sources.base import Fault, Gap, Piece, Positions, SourceError, Status
from streammetrics.io.sources.log_file import FileCheckpoint, LogFile

_PARTITION = "file"
_PAUSE = 0.02
_MAX_MARKS = 8
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".xlsx", *archives.SUFFIXES)
_STAMP = r"\d[\d_.:T-]*"


class _Position(msgspec.Struct):
    current: FileCheckpoint | None = None  # None between two files
    finished: list[FileCheckpoint] = []
    lost: list[
        FileCheckpoint
    ] = []  # files that went missing, as when the path was mistyped for a run
    since: int | None = None  # rotated files last changed before this, in ns, are not ours to read
    naming: str | None = None  # how rotated files were seen to be named
    name: str | None = None  # of the live file
    damaged: list[int] = []  # when the archives that were reported as gaps last changed

    def set_aside(self) -> None:
        """Stop looking for the current file, but know it again if it comes back."""
        if self.current:
            self.lost, self.current = [*self.lost, self.current][-_MAX_MARKS:], None


class _Entry(NamedTuple):
    path: Path
    inode: int
    changed: int


class FileSource:
    """Reads a file from its start, then what is appended, then each file that takes its place.

    A rotated file is left once it has been still for `settle` seconds and its successor has begun,
    because writers go on using it until they reopen the log.
    """

    identity = "file"  # a position knows its file by the content
    durable = True

    def __init__(self, path: Path, settle: float = 1.0) -> None:
        self.name = str(path)
        self._path = path.expanduser().absolute()
        self._settle = settle
        self._file: LogFile | None = None
        self._status = Status()
        if path.suffix.lower() in _OTHER_FORMATS:
            raise SourceError(
                f"{path} cannot be followed: a live file is plain text, an event to a line. "
                "For a finished file, use `streammetrics report`."
            )
        if os.path.exists(self._path) and not self._path.is_file():
            raise SourceError(f"{path} is not a regular file. To read a pipe, use: - < {path}")

    def open(self, positions: Positions, decoder: Decoder) -> Positions:
        self._decoder = decoder
        self._given = positions.get(_PARTITION, {})
        self._position = msgspec.convert(self._given, _Position)
        if self._position.name != self._path.name:
            self._position.set_aside()
            self._position = _Position(lost=self._position.lost, name=self._path.name)
        self._gaps: list[Gap] = []
        self._searched: list[_Entry] = []
        if self._position.since is not None:
            return {}
        with suppress(OSError):  # the first poll shows it
            self._exclude_older_logs(self._listing())
        return {_PARTITION: msgspec.to_builtins(self._position)}

    def poll(self, timeout: float) -> list[Piece]:
        deadline = time.monotonic() + timeout
        while True:
            try:
                events, lag, idle = self._read()
                self._status = Status(True, None, {_PARTITION: idle}, lag, "bytes")
            except OSError as failure:
                self.close()
                events, self._status = (
                    b"",
                    Status.failing(self._fault(failure), [_PARTITION], "bytes"),
                )
            position = msgspec.to_builtins(self._position)
            if events or position != self._given or self._gaps:
                gaps, self._gaps, self._given = self._gaps, [], position
                return [Piece(_PARTITION, events, position, gaps)]
            if (left := deadline - time.monotonic()) <= 0:
                return []
            time.sleep(min(left, _PAUSE))

    def committed(self, positions: Positions) -> None:
        pass

    def status(self) -> Status:
        return self._status

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _fault(self, failure: OSError) -> Fault:
        reason = f"Cannot read {failure.filename or self.name}: {failure.strerror}."
        if isinstance(failure, PermissionError):
            return Fault(f"{reason} Let the monitor's user read it, and list its folder.", True)
        return Fault(f"{reason} Check the path, and that the producer is running.")

    def _read(self) -> tuple[bytes, int | None, bool]:
        """Events, the bytes that remain, and whether there is nothing more for now."""
        if self._file:
            events = self._file.read()
        else:
            before = self._listing()
            self._file = self._choose(before)
            events = self._file.read() if self._file else None
            # Names may have shifted under the choice, if a rotation ran meanwhile.
            if {entry[:2] for entry in before} != {entry[:2] for entry in self._listing()}:
                events = None
        file = self._file
        if file is None or events is None:
            self.close()
            return b"", None, False
        if file.offset:
            self._position.current = file.mark()
        lag, live = file.unread_bytes(), None
        with suppress(OSError):
            live = self._path.stat()
        if live and live.st_ino == file.inode:
            if not file.offset and file.at_end:
                self.close()  # with nothing read, a truncation could not be seen
            return events, lag, file.at_end
        waiting = live.st_size if live else 0
        if file.at_end and not events and self._is_left_behind(file, waiting):
            return b"" if self._follow_copy(file) else self._finish(file), waiting, False
        return events, lag + waiting, file.at_end and not waiting and not self._later(file)

    def _is_left_behind(self, file: LogFile, waiting: int) -> bool:
        still = abs(time.time() - file.stat().st_mtime) >= self._settle
        return still and bool(waiting or self._later(file))

    def _later(self, file: LogFile) -> bool:
        """Whether another file has been rotated since this one."""
        listing, changed = self._listing(), file.stat().st_mtime_ns
        self._learn_naming(listing, file.inode)
        return any(e.inode != file.inode and e.changed >= changed for e in self._rotated(listing))

    def _follow_copy(self, file: LogFile) -> bool:
        """Go on in the live file if that is a copy of this one, as rsync and `sed -i` leave."""
        if not file.offset or not self._path.exists() or self._was_rotated(file):
            return False
        copy = self._open_file(self._path)
        if not copy.find(file.mark()):
            if not copy.skip_shared_lines(file):
                copy.close()
                return False
            if copy.has_more():
                text = (
                    f"{self.name} was replaced by a copy that differs after byte {copy.offset:,}. "
                    "It is read from there, so edited events may count twice. Only append to it."
                )
                self._gaps.append(Gap(text))
        self.close()
        self._file, self._position.current = copy, copy.mark()
        return True

    def _was_rotated(self, file: LogFile) -> bool:
        """Whether it is kept under a number or a date. Then the same lines anew are new events."""
        listing, mark = self._listing(), file.mark()
        if any(e.inode == file.inode and "#" in self._naming(e) for e in listing):
            return True
        for entry in self._rotated(listing):
            with closing(self._open_file(entry.path)) as rotated:
                if rotated.resume(mark):
                    return True
        return False

    def _finish(self, file: LogFile) -> bytes:
        self._learn_naming(self._listing(), file.inode)
        events, position = file.last_line(), self._position
        position.since = max(position.since or 0, file.stat().st_mtime_ns)
        mark = file.mark()
        earlier = [m for m in position.finished if (m.inode, m.head) != (mark.inode, mark.head)]
        position.finished, position.current = [*earlier, mark][-_MAX_MARKS:], None
        self.close()
        return events

    def _exclude_older_logs(self, listing: list[_Entry]) -> None:
        older = (entry.changed + 1 for entry in listing if entry.path != self._path)
        self._position.since = max(older, default=0)

    def _choose(self, listing: list[_Entry]) -> LogFile | None:
        position = self._position
        if position.since is None:
            self._exclude_older_logs(listing)
        if position.current is None:
            return self._next_file(listing)
        file = self._marked_file(position.current, listing)
        if file is None and listing == self._listing():
            self._gaps.append(
                Gap(
                    f"{self.name} was truncated or replaced, and no rotated copy is beside it. "
                    f"Whatever followed byte {position.current.offset:,} of it is lost. "
                    "Keep more rotated files, in its folder."
                )
            )
            position.set_aside()
        return file

    def _marked_file(self, mark: FileCheckpoint, listing: list[_Entry]) -> LogFile | None:
        """The file that was being read, under whatever name it has now."""
        rotated = self._rotated(listing)
        likeliest = sorted(
            listing, key=lambda e: (e.inode != mark.inode, e.path != self._path, e not in rotated)
        )
        for entry in likeliest:
            if entry.path != self._path and entry.changed < (self._position.since or 0):
                continue
            file = self._open_file(entry.path)
            if file.resume(mark):
                return file
            file.close()
        # A log that is read between its copying and its truncation runs past the copy's end.
        for entry in rotated:
            file = self._open_file(entry.path)
            if file.starts_like(mark) and not any(map(file.resume, self._position.finished)):
                file.skip_to_end()
                if file.offset < mark.offset:
                    return file
            file.close()
        if self._path.exists():
            if (file := self._open_file(self._path)).find(mark):
                return file
            file.close()
        return None

    def _next_file(self, listing: list[_Entry]) -> LogFile:
        """The oldest rotated file with something unread, or else the live one."""
        marks = list(self._position.finished)
        # Finding an archive's end means unpacking it, so an idle log is not searched again.
        for entry in self._rotated(listing) if listing != self._searched else ():
            file = self._open_file(entry.path)
            marks.sort(key=lambda mark: (mark.inode != entry.inode, -mark.offset))
            if mark := next(filter(file.resume, marks), None):
                marks.remove(mark)
            if file.has_more() and (mark or not self._is_copy_of_live(file)):
                return file
            file.close()
        self._searched = listing
        file = self._open_file(self._path)
        if mark := next(filter(file.resume, reversed(self._position.lost)), None):
            self._position.lost.remove(mark)
        return file

    def _is_copy_of_live(self, file: LogFile) -> bool:
        """Whether the log has been copied to `file`, but is not truncated yet."""
        if file.compressed or not self._path.exists():
            return False
        file.skip_to_end()
        whole = file.mark()
        file.rewind()
        with closing(self._open_file(self._path)) as live:
            return live.resume(whole)

    def _open_file(self, path: Path) -> LogFile:
        return LogFile(path, self._decoder.is_complete, self._note_damage)

    def _note_damage(self, file: LogFile, reason: str) -> None:
        position, changed = self._position, file.stat().st_mtime_ns
        if changed not in position.damaged:
            recent = [each for each in position.damaged if each >= (position.since or 0)]
            position.damaged = [*recent, changed]
            text = f"{file.path.name} {reason}. Its unread events are lost: post them if you can."
            self._gaps.append(Gap(text))

    def _listing(self) -> list[_Entry]:
        """The live file, and those beside it that it may have been rotated to."""
        current, entries = self._position.current, []
        folder = self._path.parent
        with os.scandir(folder) as found:
            names = {entry.name: entry for entry in found}
        for name, entry in sorted(names.items()):
            related = name.startswith(self._path.stem) or (
                current and entry.inode() == current.inode
            )
            plain = archives.strip_suffix(name)
            is_being_packed = plain != name and plain in names
            if related and not is_being_packed and entry.is_file():
                with suppress(FileNotFoundError):
                    stat = entry.stat()
                    entries.append(_Entry(folder / name, stat.st_ino, stat.st_mtime_ns))
        return entries

    def _rotated(self, listing: list[_Entry]) -> list[_Entry]:
        """The rotated files that may hold something unread, oldest first.

        `events-2.jsonl` could be another feed, so names like it count only once the log has been
        seen to take one.
        """
        certain = re.compile(rf"{re.escape(self._path.name)}[._-]{_STAMP}")
        live = {entry.inode for entry in listing if entry.path == self._path}
        rotated = [
            entry
            for entry in listing
            if entry.inode not in live
            and entry.changed >= (self._position.since or 0)
            and (
                certain.fullmatch(archives.strip_suffix(entry.path.name))
                or self._naming(entry) == self._position.naming
            )
        ]
        return sorted(rotated, key=lambda entry: (entry.changed, self._age_by_name(entry)))

    def _learn_naming(self, listing: list[_Entry], inode: int) -> None:
        for entry in listing:
            if entry.inode == inode and entry.path != self._path:
                self._position.naming = self._naming(entry)

    def _naming(self, entry: _Entry) -> str:
        return re.sub(r"\d+", "#", self._ending(entry))

    def _age_by_name(self, entry: _Entry) -> int:
        """A count of rotations rises with age, and a date falls."""
        number = int(re.sub(r"\D", "", self._ending(entry)) or 0)
        return -number if number < 10_000 else number

    def _ending(self, entry: _Entry) -> str:
        return archives.strip_suffix(entry.path.name).removeprefix(self._path.stem)
