"""Object stores and other fsspec file systems, with retries. Nothing is renamed, as object stores cannot rename."""

import io
import itertools
import logging
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, TypeVar

import fsspec
from fsspec.spec import AbstractBufferedFile

from samestep.errors import InputError, first_line, reraise_as

log = logging.getLogger(__name__)

T = TypeVar("T")

_PAUSES_SECONDS = (0.5, 1, 2, 4, 8, 16, 32)
_PERMANENT_ERRORS = (PermissionError, IsADirectoryError, InterruptedError, io.UnsupportedOperation)
# The base classes of connection errors in httpx, aiohttp and requests, which need not be installed.
_CONNECTION_ERRORS = {"TransportError", "ClientConnectionError", "ConnectionError"}
# A secret key may have a slash in it, so only a number after the colon is taken for a port.
_PASSWORD = r"(?<=://)[^/:\[]*:(?:[^/]*|(?!\d+/)[^@]*)@"
_SECRET = re.compile(r"^token$|(auth|access|api|hf|hub)_?(token|key)$|secret|password|credential", re.IGNORECASE)


def is_secret_name(name: str) -> bool:
    """Whether a setting's name suggests that its value is a credential."""
    return _SECRET.search(name) is not None


def has_secrets(url: str) -> bool:
    return "?" in url or re.search(_PASSWORD, url) is not None


def without_secrets(url: str) -> str:
    return re.sub(rf"{_PASSWORD}|(?<=://)[^/]*@|\?.*", "", url)


def http_status(error: BaseException | None) -> int | None:
    """The status code in an error of aiohttp, httpx or requests."""
    status = getattr(getattr(error, "response", None), "status_code", getattr(error, "status", None))
    return status if isinstance(status, int) else None


def outage_cause(error: BaseException | None) -> str | None:
    """Describe an error that means the server is down or out of reach. Returns None for any other error."""
    if status := http_status(error):
        return f"the server answers HTTP {status}" if status >= 500 or status in (408, 429) else None
    classes = {kind.__name__ for kind in type(error).__mro__}
    if "OfflineModeIsEnabled" in classes:
        return "HF_HUB_OFFLINE is set"
    if error is not None and (classes & _CONNECTION_ERRORS or isinstance(error, TimeoutError | socket.gaierror)):
        return first_line(error)
    return None


def hub_outage(error: BaseException | None) -> str | None:
    """The outage behind an error. transformers and datasets wrap one in errors that blame a missing file."""
    causes = []
    while error is not None:
        causes.append(outage_cause(error))
        error = error.__cause__ or error.__context__
    return next(filter(None, reversed(causes)), None)


def retrying(url: str, work: Callable[[], T]) -> T:
    """Call `work`, and retry transient errors for about a minute. Raises OSError if no attempt succeeds."""
    for attempt in itertools.count():
        error: BaseException
        try:
            return work()
        except FileNotFoundError as missing:
            # Over HTTP, fsspec reports every failed request as a missing file.
            error = missing.__cause__ or missing
            if not outage_cause(error) and http_status(error) in (None, 404):
                raise
        except (*_PERMANENT_ERRORS, InputError):
            raise
        except Exception as failure:  # each file system has errors of its own
            error = failure
        status = http_status(error)
        cause = f"the server answers HTTP {status}" if status else outage_cause(error) or first_line(error)
        cause = cause.replace(url, without_secrets(url))
        if not _is_transient(error) or attempt == len(_PAUSES_SECONDS):
            number = getattr(error, "errno", None)
            raise (OSError(number, cause) if number else OSError(cause)) from error
        if attempt == 0:
            log.warning("%s: %s; trying again", without_secrets(url), cause)
        time.sleep(_PAUSES_SECONDS[attempt])
    raise AssertionError


def _is_transient(error: BaseException) -> bool:
    if http_status(error):
        return outage_cause(error) is not None
    is_misuse = isinstance(error, ValueError | NotImplementedError | ImportError)
    return not is_misuse and not re.search("Credentials|OfflineMode", repr(error))


def reader(url: str, reopen: Callable[[], Any]) -> BinaryIO:
    """A binary stream that reconnects and continues from the same offset after a failure."""
    return io.BufferedReader(_ResumingReader(url, reopen), 1 << 16)


class _ResumingReader(io.RawIOBase):
    def __init__(self, url: str, reopen: Callable[[], Any]) -> None:
        self._url, self._reopen, self._position = url, reopen, 0
        self._stream: Any = None
        self._stream = retrying(url, reopen)
        self._seekable = self._stream.seekable()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._seekable

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = self._with_retries(lambda stream: stream.seek(offset, whence))
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._with_retries(lambda stream: stream.read(len(buffer)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        super().close()

    def _with_retries(self, work: Callable[[Any], T]) -> T:
        def attempt() -> T:
            try:
                return on_stream()
            except ValueError:  # how fsspec reports that an HTTP server cannot send a byte range
                if not self._url.startswith(("http://", "https://")):
                    raise
                self._reopen = self._download
                return on_stream()

        def on_stream() -> T:
            stream, self._stream = self._stream, None  # a stream that fails is not reused
            if stream is None:
                stream = self._reopen()
                stream.seek(self._position)
            result = work(stream)
            self._stream = stream
            return result

        return retrying(self._url, attempt)

    def _download(self) -> Any:
        log.info(f"{without_secrets(self._url)}: the server cannot send byte ranges, so the file is downloaded in full")
        system, path = fsspec.url_to_fs(self._url)
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        with system.open(path, "rb", block_size=0) as stream:
            shutil.copyfileobj(stream, copy, 1 << 20)
        return copy


@dataclass(frozen=True)
class Url:
    """The part of pathlib's interface that a run folder needs. Failures are OSErrors."""

    url: str

    def __str__(self) -> str:
        return without_secrets(self.url)

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.url}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.url.rpartition("/")[0])

    def exists(self) -> bool:
        try:  # fsspec's own `exists` returns False if the connection fails
            return self._call(lambda system, path: system.info(path))["type"] == "file" or bool(self.files())
        except FileNotFoundError:
            return False

    def files(self) -> dict[str, int]:
        def list_sizes(system: Any, path: str) -> dict[str, int]:
            entries = system.find(path, detail=True).items()
            return {
                name.removeprefix(f"{path}/"): entry["size"]
                for name, entry in entries
                if entry["type"] == "file" and name.startswith(f"{path}/") and not name.endswith("/")
            }

        try:
            return self._call(list_sizes)
        except FileNotFoundError:
            return {}

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        system, path = self._file_system()
        return reader(self.url, lambda: system.open(path, mode))

    def read_text(self, encoding: str = "utf-8") -> str:
        return self._call(lambda system, path: system.cat_file(path)).decode(encoding)

    def write_text(self, text: str) -> None:
        self.create(lambda stream: stream.write(text.encode()))

    def create(self, fill: Callable[[BinaryIO], T]) -> T:
        def write(system: Any, path: str) -> T:
            if not system.async_impl:  # object stores have no folders, and makedirs would create a bucket
                system.makedirs(path.rpartition("/")[0], exist_ok=True)
            with system.open(path, "wb") as stream:
                try:
                    return fill(stream)
                except BaseException:
                    if isinstance(stream, AbstractBufferedFile):  # closing would publish the partial file
                        with suppress(Exception):
                            stream.discard()
                        stream.closed = True
                    raise

        return self._call(write)

    def copy_to(self, target: "Url") -> None:
        self._call(lambda system, path: system.cp_file(path, target._file_system()[1]))

    def unlink(self) -> None:
        with suppress(FileNotFoundError):  # an earlier attempt may have succeeded without a response
            self._call(lambda system, path: system.rm_file(path))

    def remove_empty_folders(self) -> None:
        system, path = self._file_system()
        if not system.async_impl and not self.files():
            with suppress(OSError):
                system.rm(path, recursive=True)

    def _call(self, work: Callable[[Any, str], T]) -> T:
        system, path = self._file_system()
        system.invalidate_cache()
        return retrying(self.url, lambda: work(system, path))

    def _file_system(self) -> tuple[Any, str]:
        with reraise_as(InputError, f"cannot use {self}", ImportError, ValueError):
            protocol, options = self.url.partition("://")[0], {}
            if fsspec.get_filesystem_class(protocol).async_impl:
                options["use_listings_cache"] = False  # other processes write here too
            if protocol in ("s3", "s3a"):
                options["fixed_upload_size"] = True  # Cloudflare R2 refuses an upload whose parts differ in size
            return fsspec.url_to_fs(self.url, **options)
