"""A stand-in for the Hugging Face hub on loopback: commits, listings in pages, gated files and a rate limit."""

import hashlib
import json
import re
import threading
from urllib.parse import parse_qs, unquote, urlsplit

from tests.remote.proxy import Handler, Quiet

TOKEN = "hf_dummyDummyDummyDummyDummyDummy0123"
SIGNATURE = "dummy-signature"

_API = re.compile(r"/api/(\w+/\w+/\w+)/(revision|tree|paths-info)/([^/]+)/?(.*)")
_FILE = re.compile(r"/((?:datasets/)?\w+/\w+)/resolve/(\w{40})/(.*)")
_PAGE = 4


class Hub(Quiet):
    """It has the one repository `name`, and sends downloads on to `downloads`, another server."""

    def __init__(self, downloads):
        super().__init__(("127.0.0.1", 0), _Answer)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.downloads = downloads
        self.name = "datasets/owner/rows"
        self.commits = {}
        self.revisions = {}
        self.is_gated = False
        self.limit = None  # after so many requests for files it refuses two, and counts anew
        self.limits_pages = False  # it refuses the next request for a later page of a listing
        self.requests = []  # each is its kind, its path and its status
        self.counted = 0
        self.lock = threading.Lock()

    def push(self, folder, revision="main"):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit] = files
        self.revisions |= {revision: commit, commit: commit}
        return commit

    def asked(self, kind, status=None):
        return [path for own, path, answered in self.requests if own == kind and status in (None, answered)]

    def is_over_limit(self):
        with self.lock:
            self.counted += 1
            return self.limit is not None and (self.counted - 1) % (self.limit + 2) >= self.limit


class Downloads(Quiet):
    """The host that the hub redirects to. It must never see the token."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Download)
        self.blobs = {}
        self.authorizations = set()
        self.serves_ranges = True
        self.cuts = 0  # so many of the next whole files break off halfway


def _entry(path, content):
    if content is None:
        return {"type": "directory", "path": path, "oid": "0" * 40}
    return {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}


def _entries(files):
    folders = {path[: slash.start()]: None for path in files for slash in re.finditer("/", path)}
    return dict(sorted((files | folders).items()))


class _Answer(Handler):
    def do_POST(self):
        self.form = parse_qs(self.rfile.read(int(self.headers["content-length"])).decode())
        self.do_GET()

    def do_GET(self):
        url = urlsplit(self.path)
        api, file = _API.fullmatch(url.path), _FILE.fullmatch(url.path)
        if file:
            name, kind, revision, path = file[1], "file", file[2], unquote(file[3])
        else:
            name, kind, revision, path = map(unquote, api.groups())
        status, headers, body = self._respond(name.removeprefix("models/"), kind, revision, path, parse_qs(url.query))
        self.server.requests.append((kind, path, status))
        self.answer(status, headers, json.dumps(body).encode())

    def _respond(self, name, kind, revision, path, query):
        hub = self.server
        if name != hub.name:
            return self._refuse(401, "RepoNotFound")
        if revision not in hub.revisions:
            return self._refuse(404, "RevisionNotFound")
        commit = hub.revisions[revision]
        entries = _entries(hub.commits[commit])
        if kind == "revision":
            return 200, {}, {"id": name, "sha": commit}
        if kind == "paths-info":
            return 200, {}, [_entry(path, entries[path]) for path in self.form["paths"] if path in entries]
        return self._list(entries, path, query) if kind == "tree" else self._redirect(entries, path)

    def _list(self, entries, folder, query):
        if folder and entries.get(folder, b"") is not None:
            return self._refuse(404, "EntryNotFound")
        start = int(query.get("cursor", [0])[0])
        if start and self.server.limits_pages:
            self.server.limits_pages = False
            return 429, {"retry-after": "0"}, {}
        recursive = query["recursive"][0].lower()
        below = f"{folder}/".lstrip("/")
        paths = [path for path in entries if path.startswith(below)]
        paths = [path for path in paths if recursive == "true" or "/" not in path[len(below) :]]
        following = f"{self.server.endpoint}{urlsplit(self.path).path}?recursive={recursive}&cursor={start + _PAGE}"
        link = {"link": f'<{following}>; rel="next"'} if start + _PAGE < len(paths) else {}
        return 200, link, [_entry(path, entries[path]) for path in paths[start : start + _PAGE]]

    def _redirect(self, entries, path):
        hub = self.server
        if hub.is_over_limit():
            return self._refuse(429, "")
        if hub.is_gated and self.headers["authorization"] != f"Bearer {TOKEN}":
            return self._refuse(403 if self.headers["authorization"] else 401, "GatedRepo")
        blob = _entry(path, entries[path])["oid"]
        hub.downloads.blobs[blob] = entries[path]
        return 302, {"location": f"http://127.0.0.1:{hub.downloads.server_port}/{blob}?Signature={SIGNATURE}"}, {}

    def _refuse(self, status, code):
        """As a careless server might, it repeats what it was sent."""
        message = f"Refused {self.headers['authorization']}"
        return status, {"x-error-code": code, "x-error-message": message}, {"error": message}


class _Download(Handler):
    def do_GET(self):
        server = self.server
        server.authorizations.add(self.headers["authorization"])
        content = server.blobs[urlsplit(self.path).path[1:]]
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["range"] or "")
        if span and server.serves_ranges:
            part = content[int(span[1]) : int(span[2]) + 1]
            self.answer(206, {"content-range": f"bytes {span[1]}-{span[2]}/{len(content)}"}, part)
        elif server.cuts:
            server.cuts -= 1
            self.close_connection = True
            self.answer(200, {"content-length": len(content)}, content[: len(content) // 2])
        else:
            self.answer(200, {}, content)
