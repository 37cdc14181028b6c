"""What makes a retry count once: idempotency keys, and the sequence numbers of senders."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

from ..core.layout import Ints
from ..streams.times import duration
from ..streams.watermark import FOREVER, NEVER
from .errors import ConflictError
from .store import Database, one

KEY_LIFE = duration("7d")
MAX_KEYS = 5_000_000
MAX_SENDERS = 100_000
MAX_GAPS = 1000


class Receipt(msgspec.Struct, frozen=True):
    """What became of a request, now that it is durable.

    `accepted` events were taken, `skipped` ones lack a value that the metrics need, and `rejected`
    ones are dead letters. `errors` has the reasons of a few of the last two kinds. A `duplicate`
    was counted before, and is answered as it was then.
    """

    accepted: int = 0
    rejected: int = 0
    duplicate: bool = False
    errors: Sequence[str] = ()
    skipped: int = 0


@dataclass
class Post:
    """A request's events, with its idempotency key if it has one."""

    body: bytes
    key: str | None

    @cached_property
    def digests(self) -> tuple[bytes, bytes]:
        key = (self.key or "").encode(errors="surrogatepass")
        return hashlib.sha256(key).digest()[:16], hashlib.sha256(self.body).digest()[:16]


def earlier_receipt(db: Database, model: int, feed: str, post: Post) -> Receipt | None:
    key, body = post.digests
    query = "select digest, receipt from receipts where model = ? and feed = ? and key = ?"
    for known, receipt in db.execute(query, (model, feed, key)).fetchall():
        if not known:
            raise ConflictError(
                "This request was counted, and some of its events may have been deleted since. "
                "Send only those of the deleted range, with a new Idempotency-Key."
            )
        if known != body:
            raise ConflictError("This Idempotency-Key was used for other events. Use a new key.")
        earlier = msgspec.msgpack.decode(receipt, type=Receipt)
        return msgspec.structs.replace(earlier, duplicate=True)
    return None


def keep_receipt(
    db: Database, model: int, feed: str, post: Post, receipt: Receipt, times: Ints, now: int
) -> None:
    key, body = post.digests
    first = times.min(initial=FOREVER, where=times > NEVER)  # a time may be missing
    reach = int(first), int(times.max(initial=NEVER))
    row = model, feed, key, now, body, msgspec.msgpack.encode(receipt), *reach
    newest = db.execute("insert into receipts values (?, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid or 0
    db.execute(  # two go for each that comes, so the table shrinks to what must be kept
        "delete from receipts where rowid in (select rowid from receipts order by rowid limit 2) "
        "and (time < ? or rowid <= ?)",
        (now - KEY_LIFE, newest - MAX_KEYS),
    )


def forget_receipts(db: Database, model: int, start: int, end: int, has_ids: bool) -> int:
    """Let the requests of a deleted stretch be sent again. Returns how many may be.

    One that also had other events would count those twice, so it is refused, unless they have ids.
    """
    touching = "model = ?1 and coalesce(last, time) >= ?2 and coalesce(first < ?3, 1)"
    whole = touching if has_ids else "model = ?1 and ?2 <= first and first <= last and last < ?3"
    count = db.execute(f"delete from receipts where {whole}", (model, start, end)).rowcount
    db.execute(f"update receipts set digest = x'' where {touching}", (model, start, end))
    return count


class Sequences(msgspec.Struct, array_like=True):
    """The numbers that a sender has used, as `edges` of runs: start, stop, start, stop and so on.

    >>> seen = Sequences()
    >>> [seen.add(number) for number in (0, 2, 0, 1, 2)], seen.edges
    ([True, True, False, True, False], [0, 3])
    """

    edges: list[int] = []
    floor: int = 0  # what lay below this was forgotten
    digest: str = ""  # that came with the newest number

    def add(self, number: int, digest: str = "") -> bool:
        """False if it had been added before. With a `digest`, only the newest batch may repeat."""
        if number < self.floor:
            raise ConflictError(
                f"Sequence {number} is too old to tell whether it was counted: the sender has left "
                f"more than {MAX_GAPS:,} gaps since. If it starts again, give it a new name."
            )
        if bisect_right(self.edges, number) % 2:
            if digest and (digest != (self.digest or digest) or number < self.edges[-2]):
                raise ConflictError(
                    "This sender has already used that sequence for other events. Give a new "
                    "`sender` to each new checkpoint, and to each further sink for one model."
                )
            return False
        self.digest = digest
        self.edges = sorted(set(self.edges) ^ {number, number + 1})
        if len(self.edges) > 2 * MAX_GAPS + 2:
            self.floor, self.edges = self.edges[1], self.edges[2:]
        return True


def sequences_of(db: Database, model: int, sender: str) -> Sequences:
    saved = one(db, "select sequences from senders where model = ? and name = ?", model, sender)
    return Sequences() if saved is None else msgspec.msgpack.decode(saved, type=Sequences)


def keep_sender(
    db: Database, model: int, sender: str, sequences: Sequences, events: int, now: int, last: bool
) -> None:
    is_known = one(db, "select 1 from senders where model = ? and name = ?", model, sender)
    row = model, sender, now, events, msgspec.msgpack.encode(sequences), last
    db.execute(
        "insert into senders values (?, ?, ?, ?, ?, ?) on conflict (model, name) do update set "
        "stopped = excluded.stopped, "
        "time = excluded.time, events = events + excluded.events, sequences = excluded.sequences",
        row,
    )
    if not is_known:  # of too many, forget the longest silent
        surplus = "select rowid from senders where model = ? order by time desc limit -1 offset ?"
        db.execute(f"delete from senders where rowid in ({surplus})", (model, MAX_SENDERS))
