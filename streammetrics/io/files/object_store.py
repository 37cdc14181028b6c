"""Object stores, through `pyarrow.fs`."""

from __future__ import annotations

import errno
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import IO, Any, Self, cast
from urllib.parse import parse_qsl, quote, unquote, urlencode

from streammetrics.io.files.ranged import RangedFile
from streammetrics.io.files.table import FileError
from streammetrics.io.secrets import without_secrets

SCHEMES = ("s3", "s3a", "gs", "gcs", "abfs", "abfss", "hdfs")

# A secret key may hold a slash, and a glob a question mark. Only HDFS has a port after the colon.
_URL = re.compile(
    r"(?P<scheme>\w+)://(?:(?<!hdfs://)(?P<user>[^/:]*):(?P<password>[^@]*(?:@[^/@]*(?=@))*)@)?"
    r"(?P<host>[^/?]*)(?P<path>.*?)(?:\?(?P<query>\w+=.*))?",
    re.DOTALL,
)
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE)_.*(KEY|SECRET|TOKEN)")
_DENIED = re.compile(r"ACCESS_DENIED|(status|Error:) 403")


class Url(str):
    """A place in a store. Its text has no credentials or options, so it is safe to show."""

    store: ObjectStore
    key: str  # from the store's root, as it is stored: nothing is percent-decoded

    def __new__(cls, store: ObjectStore, key: str) -> Self:
        url = super().__new__(cls, f"{store.name}/{key}" if key else store.name)
        url.store, url.key = store, key
        return url

    def __truediv__(self, name: str) -> Url:
        return Url(self.store, f"{self.key}/{name}" if self.key else name)

    @property
    def parent(self) -> Url:
        return Url(self.store, self.key.rpartition("/")[0])

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]


def parse_url(text: str) -> Url:
    """Nothing is reached yet.

    >>> url = parse_url("s3://KEY:SE/CRET@lake/day=?/a b.csv?region=eu-west-1")
    >>> url, url.key
    ('s3://lake/day=?/a b.csv', 'day=?/a b.csv')
    """
    scheme = text.partition("://")[0]
    if scheme not in SCHEMES:  # the rest may hold a secret, in a form that we do not know
        raise FileError(
            f"A URL cannot start with {scheme}://. Use {', '.join(SCHEMES)} or file, "
            "or download it and pipe it in."
        )
    parts = cast(re.Match[str], _URL.fullmatch(text))
    if not parts["host"] or (":" in parts["host"] and scheme != "hdfs"):
        raise FileError(
            f"A URL has the form {scheme}://BUCKET/PATH. "
            "For a server of your own, add ?endpoint_override=URL."
        )
    login = None if parts["user"] is None else (unquote(parts["user"]), unquote(parts["password"]))
    options = dict(parse_qsl(parts["query"] or ""))
    return Url(ObjectStore(scheme, parts["host"], login, options), parts["path"].strip("/"))


class ObjectStore:
    """One bucket, as a URL reaches it. It lasts for one run, and asks about each name only once.

    Its failures are `OSError`s, whose text has no secret.
    """

    def __init__(
        self, scheme: str, host: str, login: tuple[str, str] | None, options: dict[str, str]
    ) -> None:
        self.name = f"{scheme}://{host}"
        self._scheme, self._host = "s3" if scheme == "s3a" else scheme, host
        self._login, self._options = login, options
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        if self._scheme == "s3" and endpoint:
            self._options = {"endpoint_override": endpoint} | options
        self._found: dict[str, Any] = {}
        self._listings: dict[str, dict[str, Any]] = {}

    @property
    def endpoint(self) -> str:
        """The server, where it is not the scheme's own."""
        given = self._options.get("endpoint_override", "")
        is_whole = "://" in given or not given
        return given if is_whole else f"{self._options.get('scheme', 'https')}://{given}"

    @property
    def identity(self) -> str:
        """What all the URLs for this bucket share."""
        return f"{self._scheme}://{self._host} at {self.endpoint}"

    @cached_property
    def _connection(self) -> tuple[Any, str]:
        """Arrow's file system, and its path for the root."""
        import pyarrow.fs

        login = ":".join(quote(x, safe="") for x in self._login) + "@" if self._login else ""
        query = urlencode(self._options, quote_via=quote)
        return pyarrow.fs.FileSystem.from_uri(f"{self._scheme}://{login}{self._host}/?{query}")

    @property
    def _filesystem(self) -> Any:
        return self._connection[0]

    def _path(self, url: Url) -> str:
        root = self._connection[1]
        return posixpath.join(root, url.key) if url.key else root.rstrip("/") or root

    def without_secrets(self, text: str) -> str:
        """A client's message may quote the URL, or the request that a server refused."""
        secrets = [*(self._login or ()), self._options.get("sig", "")]
        secrets += [value for name, value in os.environ.items() if _SECRET_VARIABLE.match(name)]
        secrets += [quote(secret, safe="") for secret in secrets]
        settings = {f"secret {at}": secret for at, secret in enumerate(secrets)}
        return without_secrets(text, settings | self._options)

    @contextmanager
    def _failing_safely(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, NotImplementedError) as error:  # all that Arrow raises
            text = self.without_secrets(str(error)).strip().rstrip(".")
            if isinstance(error, PermissionError) or _DENIED.search(str(error)):
                advice = "Access is denied. Check the credentials, and what they allow"
                raise PermissionError(errno.EACCES, f"{advice} ({text})") from None
            if isinstance(error, FileNotFoundError):
                text = os.strerror(errno.ENOENT)
            raise OSError(errno.EIO, text) from None

    def find(self, url: Url) -> Any:
        """Arrow's `FileInfo`, or None if nothing is there."""
        if url.key and (listing := self._listings.get(url.parent.key)) is not None:
            return listing.get(url.name)
        if url.key not in self._found:
            with self._failing_safely():
                info = self._filesystem.get_file_info(self._path(url))
            self._found[url.key] = None if info.type == info.type.NotFound else info
        return self._found[url.key]

    def is_known_absent(self, url: Url) -> bool:
        """Whether a listing already shows that nothing is there."""
        return url.name not in self._listings.get(url.parent.key, [url.name])

    def list_folder(self, url: Url) -> dict[str, Any]:
        """The `FileInfo` of all that is directly in a folder, by name."""
        import pyarrow.fs

        if url.key not in self._listings:
            with self._failing_safely():
                selector = pyarrow.fs.FileSelector(self._path(url), allow_not_found=True)
                infos = self._filesystem.get_file_info(selector)
            folders = {info.base_name: info for info in infos if not info.is_file}
            files = {info.base_name: info for info in infos if info.is_file}
            # Some writers mark a folder with an empty object of its name.
            if twins := [name for name in folders.keys() & files.keys() if files[name].size]:
                raise FileError(f"{url / min(twins)} is both a file and a folder. Rename one.")
            self._listings[url.key] = files | folders
        return self._listings[url.key]

    @contextmanager
    def open_file(self, url: Url) -> Iterator[IO[bytes]]:
        """Parts are fetched as they are read, so the object must stay the same throughout."""

        def open_object() -> tuple[Any, Any]:
            with self._failing_safely():
                file = self._filesystem.open_input_file(self._path(url))
                return file, (file.size(), file.metadata())

        def fetch(start: int, size: int) -> bytes:
            with self._failing_safely():
                return remote.read_at(size, start)

        remote, version = open_object()
        with remote, RangedFile(fetch, remote.size()) as file:
            yield cast(IO[bytes], file)
        if file.fetches > 1 and open_object()[1] != version:
            raise FileError("It was replaced while it was being read. Run this again.")

    def write(self, url: Url, data: bytes) -> None:
        """An object appears only once all of it has arrived."""
        with (
            self._failing_safely(),
            self._filesystem.open_output_stream(self._path(url), compression=None) as file,
        ):
            file.write(data)

    def delta_arguments(self, url: Url) -> tuple[str, dict[str, str]]:
        """The URL and `storage_options` that take Delta's own client to the same place."""
        options = {}
        if self._scheme == "s3":
            options["aws_region"] = self._filesystem.region
            if self.endpoint:
                is_plain = str(self.endpoint.startswith("http:")).lower()
                options |= {"aws_endpoint_url": self.endpoint, "aws_allow_http": is_plain}
            if self._login:
                options["aws_access_key_id"], options["aws_secret_access_key"] = self._login
        elif self._login or self._options:
            raise FileError("Give a Delta table's credentials in the environment, not in its URL.")
        return f"{self._scheme}://{self._host}/{quote(url.key, safe='/=')}", options
