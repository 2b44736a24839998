"""Data and run folders at URLs, on servers that fail or lack a feature."""

import io
import math
import random

import fsspec
import pyarrow
import pyarrow.parquet
import pytest
from fsspec.implementations.ftp import FTPFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from samestep import InputError, storage
from samestep.config import load_config
from samestep.data import summary
from samestep.data.locations import File, find_files
from samestep.modalities.datasets import Datasets
from samestep.storage import remote

from loopback import serving

CONTENT = b'{"input_ids": [1, 2, 3]}\n'


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that the retries would have slept."""
    slept = []
    monkeypatch.setattr(remote, "time", type("Clock", (), {"sleep": slept.append}))
    return slept


@pytest.fixture
def server(pauses):
    pytest.importorskip("aiohttp")
    with serving() as server:
        server.files["/a.jsonl"] = CONTENT
        yield server


def token_ids(url):
    datasets = Datasets(load_config({"data": {"train": url}}))
    return [example["input_ids"] for example in summary.examples(datasets.train)]


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_short_outage_is_retried_when_listing_sizing_and_opening(server, status):
    file, server.failure_status = File(f"{server.url}/a.jsonl"), status
    server.failures = 8
    assert find_files(file.path) == [file]
    server.failures = 8
    assert file.info()["size"] == len(CONTENT)
    server.failures = 8
    with file.open() as stream:
        server.failures = 4
        assert stream.read() == CONTENT


@pytest.mark.parametrize("name", ["a.jsonl?key=secret", "*.jsonl"])
def test_a_lasting_outage_is_retried_for_a_minute_and_then_named(server, pauses, name):
    server.failures = math.inf
    with pytest.raises(InputError, match="the server answers HTTP 503") as error:
        token_ids(f"{server.url}/{name}")
    assert 60 <= sum(pauses) < 70 and "secret" not in str(error.value)


def test_a_server_that_is_down_is_not_taken_for_a_missing_file(server, pauses):
    server.shutdown()
    server.server_close()
    with pytest.raises(InputError, match="Cannot connect"):
        token_ids(f"{server.url}/a.jsonl")
    assert sum(pauses) >= 60


@pytest.mark.parametrize(("status", "message"), [(404, "no such file"), (403, "the server answers HTTP 403")])
def test_a_missing_or_forbidden_file_is_not_retried(server, pauses, status, message):
    server.failures, server.failure_status = math.inf, status
    with pytest.raises(InputError, match=message):
        token_ids(f"{server.url}/a.jsonl")
    assert pauses == []


@pytest.mark.parametrize("headers", [{}, {"Accept-Ranges": "none"}], ids=["ignores ranges", "declines ranges"])
def test_a_server_without_byte_ranges_is_read_in_full(server, headers):
    server.has_ranges, server.headers = False, headers
    content = server.files["/large.bin"] = random.Random(0).randbytes(11 << 20)  # more than two of fsspec's blocks
    with File(f"{server.url}/large.bin").open() as stream:
        assert stream.read() == content
        stream.seek(-5, io.SEEK_END)
        assert stream.read() == content[-5:]
    parquet = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": [[1, 2, 3]], "unused": [content]}), parquet)
    server.files["/a.parquet"] = parquet.getvalue()
    assert token_ids(f"{server.url}/a.parquet") == [[1, 2, 3]]


class HostFileSystem(MemoryFileSystem):
    """Files in memory, with URLs that are parsed as FTP's and HDFS's are."""

    protocol = "hosted"
    find = fsspec.AbstractFileSystem.find
    _get_kwargs_from_urls = staticmethod(FTPFileSystem._get_kwargs_from_urls)
    _strip_protocol = FTPFileSystem._strip_protocol

    def ls(self, path, **options):
        if (self.storage_options.get("host"), self.storage_options.get("port")) != ("store", 8020):
            raise ValueError("this is another host")
        if path.endswith("/locked"):
            raise PermissionError(f"{path} cannot be read")
        return super().ls(path, **options)


@pytest.fixture
def hosted(tmp_path):
    fsspec.register_implementation("hosted", HostFileSystem, clobber=True)
    for name in ("a.jsonl", "deep/b.jsonl"):
        MemoryFileSystem().pipe(f"/{tmp_path.name}/{name}", CONTENT)
    return f"hosted://me:secret@store:8020/{tmp_path.name}"


@pytest.mark.parametrize("pattern", ["", "/", "/**/*.jsonl"])
def test_the_files_of_a_folder_or_glob_keep_their_host(hosted, pattern):
    assert [file.path for file in find_files(hosted + pattern)] == [f"{hosted}/a.jsonl", f"{hosted}/deep/b.jsonl"]
    assert token_ids(hosted + pattern) == [[1, 2, 3]] * 2


def test_an_unreadable_folder_is_not_taken_for_an_empty_one(hosted, tmp_path):
    MemoryFileSystem().pipe(f"/{tmp_path.name}/locked/c.jsonl", CONTENT)
    with pytest.raises(InputError, match="locked cannot be read"):
        find_files(f"{hosted}/locked")


def test_an_s3_upload_has_parts_of_one_size_as_cloudflare_r2_requires(monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    parts = []

    def call_s3(self, method, *arguments, **options):
        if method == "upload_part":
            parts.append(len(options["Body"]))
        return {"UploadId": "1", "ETag": "1"}

    monkeypatch.setattr(s3fs.core.S3File, "_call_s3", call_s3)
    monkeypatch.setattr(s3fs.S3FileSystem, "default_block_size", 5 << 20)
    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
    writes = [6 << 20, 13 << 20, 1 << 20, 7 << 20]
    storage.create(storage.place("s3://bucket") / "a", lambda stream: [stream.write(bytes(size)) for size in writes])
    assert parts == [5 << 20] * 5 + [2 << 20]
