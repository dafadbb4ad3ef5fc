"""The web, Google's and Azure's clients, against stand-ins that speak the little that we ask of each protocol."""

import base64
import email.utils
import json
import re
import sys
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from lightning_latents import LatentDataset, LatentsError, Source
from tests.formats.indexed_support import assert_same, read_all
from tests.remote.proxy import Handler, Quiet, serving
from tests.remote.support import FIXTURES, checked_ids, loader_of, write_shards


class Files(Handler):
    """Serves `server.root` with ranges, and lists it as Google's XML API and Azure's blob service do."""

    def do_GET(self):
        self.server.requests.append((self.command, self.path, self.headers["Authorization"]))
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        path = self.server.root / unquote(url.path).lstrip("/").removeprefix(self.server.bucket).lstrip("/")
        if "prefix" in query:
            return self.answer(200, {}, self._listing(query["prefix"], is_azure="restype" in query).encode())
        if not path.is_file():
            return self.answer(404, {}, b"")
        if self.command == "HEAD" and self.server.head_status:
            return self.answer(self.server.head_status, {}, b"")
        body = path.read_bytes()
        headers = {"last-modified": _date(path)} | ({"etag": f'"{_tag(path)}"'} if self.server.bucket else {})
        if (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")) and self.server.has_ranges:
            first, last = map(int, asked.groups())
            headers["content-range"] = f"bytes {first}-{last}/{len(body)}"
            return self.answer(206, headers, body[first : last + 1])
        return self.answer(200, headers, body)

    def send_header(self, name, value):
        if name == "content-length" and not self.server.has_lengths:
            name, value = "connection", "close"
        super().send_header(name, value)

    def do_POST(self):
        """Google's token service."""
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(200, {}, b'{"access_token": "exchanged", "token_type": "Bearer", "expires_in": 3600}')

    def _listing(self, prefix, is_azure):
        files = [(prefix + path.name, path) for path in sorted((self.server.root / prefix).iterdir())]
        if is_azure:
            blobs = "".join(
                f"<Blob><Name>{key}</Name><Properties><Last-Modified>{_date(path)}</Last-Modified>"
                f"<Etag>{_tag(path)}</Etag><Content-Length>{path.stat().st_size}</Content-Length>"
                "<Content-Type>application/octet-stream</Content-Type></Properties></Blob>"
                for key, path in files
            )
            return f"<EnumerationResults><Prefix>{prefix}</Prefix><Blobs>{blobs}</Blobs></EnumerationResults>"
        contents = "".join(
            f"<Contents><Key>{key}</Key><Size>{path.stat().st_size}</Size><ETag>&quot;{_tag(path)}&quot;</ETag>"
            "<LastModified>2025-01-01T00:00:00.000Z</LastModified></Contents>"
            for key, path in files
        )
        return f"<ListBucketResult>{contents}</ListBucketResult>"


def _date(path):
    return email.utils.formatdate(path.stat().st_mtime, usegmt=True)


def _tag(path):
    return f"0x{path.stat().st_mtime_ns:X}"


@contextmanager
def files_at(root, bucket="", has_ranges=True, has_lengths=True, head_status=None, requests=None):
    server = Quiet(("127.0.0.1", 0), Files)
    server.root, server.bucket, server.has_ranges = root, bucket, has_ranges
    server.has_lengths, server.head_status = has_lengths, head_status
    server.requests = [] if requests is None else requests
    with serving(server):
        yield f"http://127.0.0.1:{server.server_port}"


@pytest.mark.parametrize(("scheme", "option"), [("gs", "base_url"), ("az", "endpoint")])
def test_google_and_azure_give_the_local_batches(small, monkeypatch, scheme, option):
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "dummy-token")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "dummy")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", base64.b64encode(b"dummy-key").decode())
    with files_at(small.folder.parent, "bucket") as endpoint:
        options = {option: endpoint, "retries": 0} | ({"skip_signature": True} if scheme == "gs" else {})
        remote = loader_of(f"{scheme}://bucket/rows", storage_options=options)
        assert checked_ids(remote) == checked_ids(loader_of(small.folder))


@pytest.fixture
def workload_identity(small, tmp_path, monkeypatch):
    """A source on Google's store, and the requests that reach the store."""
    requests = []
    with files_at(small.folder.parent, "bucket", requests=requests) as endpoint:
        (tmp_path / "token").write_text("dummy-token")
        settings = {
            "type": "external_account",
            "audience": "dummy-audience",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{endpoint}/token",
            "credential_source": {"file": str(tmp_path / "token")},
        }
        (tmp_path / "identity.json").write_text(json.dumps(settings))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "identity.json"))
        yield Source("gs://bucket/rows", storage_options={"base_url": endpoint, "retries": 0}), requests


def test_googles_workload_identity_file_gives_the_token(small, workload_identity):
    pytest.importorskip("google.auth")
    source, requests = workload_identity
    assert len(LatentDataset(source)) == small.rows
    assert {authorization for _, _, authorization in requests} == {"Bearer exchanged"}


def test_a_workload_identity_file_names_the_package_that_it_needs(workload_identity, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.auth", None)
    with pytest.raises(LatentsError, match=r"'external_account'.*pip install 'google-auth"):
        LatentDataset(workload_identity[0])


@pytest.mark.parametrize("head_status", [None, 403, 405, 501])
@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_web_server_gives_the_local_batches(small, has_ranges, head_status):
    with files_at(small.folder.parent, has_ranges=has_ranges, head_status=head_status) as root:
        assert checked_ids(loader_of(f"{root}/rows")) == checked_ids(loader_of(small.folder))


def test_a_web_server_that_sends_no_lengths_is_refused_at_once(small):
    with (
        files_at(small.folder.parent, has_lengths=False) as root,
        pytest.raises(LatentsError, match=r"json: the server sends no Content-Length.*Download them"),
    ):
        LatentDataset(f"{root}/rows")


@pytest.mark.parametrize("name", ["mds_dynamic", "litdata_dict"])
def test_a_web_server_needs_no_listing_for_a_format_with_an_index(name):
    with files_at(FIXTURES) as root:
        assert_same(read_all(f"{root}/{name}"), read_all(FIXTURES / name))


def test_plain_shards_on_a_web_server_are_given_as_a_list():
    paths = sorted((FIXTURES / "safetensors_shards").glob("*.safetensors"))
    with files_at(FIXTURES / "safetensors_shards") as root:
        assert_same(read_all([f"{root}/{path.name}" for path in paths]), read_all(paths))
        with pytest.raises(LatentsError, match=r"cannot be listed\. Give a list"):
            LatentDataset(f"{root}/*.safetensors")
        with pytest.raises(LatentsError, match=f"{root}/nothing"):
            LatentDataset(f"{root}/nothing")
        with pytest.raises(LatentsError, match="a web server takes no 'region'"):
            LatentDataset(Source(f"{root}/nothing", storage_options={"region": "x"}))


def test_a_file_with_no_etag_that_changed_is_an_error(tmp_path):
    shard = sorted(write_shards(tmp_path / "rows", 4).glob("*.safetensors"))[2]
    with files_at(tmp_path) as root:
        paths = sorted(shard.parent.glob("*.safetensors"))
        loader = loader_of([f"{root}/rows/{path.name}" for path in paths], format="safetensors", layout="stacked")
        shard.write_bytes(shard.read_bytes() + b"?")
        with pytest.raises(LatentsError, match=f"{shard.name} changed during the run"):
            list(loader)
