"""A stand-in for one dataset repository on the Hugging Face Hub, with its limits, for the real client to talk to."""

import base64
import datetime
import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPOSITORY, TOKEN, READ_TOKEN = "acme/images", "hf_write", "hf_read"
_PAGE = 1000


class Refusal(Exception):
    def __init__(self, status, message, code=None, headers=None):
        self.status, self.message = status, message
        self.headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {}) | (headers or {})


class Hub:
    def __init__(self):
        self.commits_an_hour, self.files_in_a_folder = 128, 10_000
        self.files, self.commits, self.bytes_read = {}, [], Counter()
        self.last_modified = datetime.datetime(2020, 1, 1)
        self.before_request = self.before_commit = lambda: None
        self.replies_to_lose = 0
        self._blobs, self._lock = {}, threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.options = {"endpoint": self.endpoint, "token": TOKEN}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    @property
    def head(self):
        return f"{len(self.commits):040x}"

    def commit(self, changes):
        """`changes` maps paths to bytes, or to None for a deletion."""
        if len(self.commits) >= self.commits_an_hour:
            raise Refusal(429, f"You have exceeded the rate limit for commits ({self.commits_an_hour} per hour).")
        if any(data is None and path not in self.files for path, data in changes.items()):
            raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
        files = {path: data for path, data in (self.files | changes).items() if data is not None}
        if max(Counter(path.rpartition("/")[0] for path in files).values(), default=0) > self.files_in_a_folder:
            raise Refusal(400, "Your push was rejected because it contains too many files per directory.")
        self.files, self.last_modified = files, datetime.datetime.now(datetime.UTC)
        self.commits.append(sorted(changes))

    def answer(self, method, target, headers, body):
        """The reply's body (bytes or JSON), its status and its headers."""
        path, query = unquote(urlsplit(target).path), parse_qs(urlsplit(target).query)
        if path.startswith("/blob/"):
            self._blobs[hashlib.sha256(body).hexdigest()] = body
            return b"", 200, {}
        if path == "/api/validate-yaml":
            return {}, 200, {}
        self.before_request()
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        match = re.fullmatch(rf"(?:/api)?/datasets/{REPOSITORY}(?:\.git/info)?/?([^/]*)/?([^/]*)/?(.*)", path)
        if token not in (TOKEN, READ_TOKEN) or not match:
            raise Refusal(404 if token == TOKEN else 401, "Repository not found", "RepoNotFound")
        verb, _, name = match.groups()
        if verb in ("auth-check", "preupload", "lfs", "commit") and token != TOKEN:
            raise Refusal(403, "You have read access but not the required permissions for this operation")
        if verb == "commit":
            self.before_commit()
        with self._lock:
            if verb == "resolve":
                return self._resolve(method, name, headers.get("Range"))
            if verb == "tree":
                return self._tree(name, int(query.get("cursor", [0])[0]))
            return self._api(verb, body), 200, {}

    def _entry(self, path):
        if (data := self.files.get(path)) is None:
            return {"type": "directory", "path": path, "oid": "0" * 40}
        entry = {"type": "file", "path": path, "size": len(data)}
        entry["oid"] = hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
        if (digest := hashlib.sha256(data).hexdigest()) in self._blobs:
            entry |= {"oid": "1" * 40, "lfs": {"oid": digest, "size": len(data), "pointerSize": 130}}
        return entry

    def _tree(self, folder, start):
        prefix = folder and f"{folder}/"
        paths = sorted(
            {prefix + path[len(prefix) :].partition("/")[0] for path in self.files if path.startswith(prefix)}
        )
        if folder and not paths:
            raise Refusal(404, f"{folder} does not exist", "EntryNotFound")
        following = f"{self.endpoint}/api/datasets/{REPOSITORY}/tree/main/{folder}?cursor={start + _PAGE}"
        link = {"Link": f'<{following}>; rel="next"'} if start + _PAGE < len(paths) else {}
        return [self._entry(path) for path in paths[start : start + _PAGE]], 200, link

    def _resolve(self, method, path, wanted):
        if (data := self.files.get(path)) is None:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        headers = {"X-Repo-Commit": self.head, "ETag": f'"{self._entry(path)["oid"]}"'}
        if wanted:
            first, last = wanted.removeprefix("bytes=").split("-")
            data = data[int(first) : int(last) + 1 if last else None]
        self.bytes_read[path] += len(data) * (method == "GET")
        return data, 206 if wanted else 200, headers

    def _api(self, verb, body):
        if verb == "paths-info":
            return [self._entry(path) for path in parse_qs(body.decode())["paths"] if path in self.files]
        if verb == "preupload":
            modes = {each["path"]: each["path"].endswith((".tar", ".parquet")) for each in json.loads(body)["files"]}
            modes = {path: "lfs" if large else "regular" for path, large in modes.items()}
            return {
                "files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
            }
        if verb == "lfs":
            upload = {"actions": {"upload": {"href": f"{self.endpoint}/blob/"}}}
            return {"objects": [each | upload for each in json.loads(body)["objects"]]}
        if verb == "commit":
            header, *lines = map(json.loads, body.splitlines())
            if header["value"].get("parentCommit", self.head) != self.head:
                raise Refusal(412, "A commit has happened since. Please refresh and try again.")
            if len(lines) > 100:
                raise Refusal(400, "A commit should hold at most 100 files.")
            self.commit({line["value"]["path"]: self._contents(line["key"], line["value"]) for line in lines})
            if self.replies_to_lose:
                self.replies_to_lose -= 1
                raise Refusal(504, "Gateway timeout")
            return {"commitUrl": f"{self.endpoint}/datasets/{REPOSITORY}/commit/{self.head}", "commitOid": self.head}
        return {"id": REPOSITORY, "sha": self.head, "lastModified": f"{self.last_modified:%Y-%m-%dT%H:%M:%S.%fZ}"}

    def _contents(self, kind, value):
        if kind == "lfsFile":
            return self._blobs[value["oid"]]
        return base64.b64decode(value["content"]) if kind == "file" else None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            reply, status, headers = self.server.hub.answer(self.command, self.path, self.headers, body)
        except Refusal as refusal:
            reply, status, headers = {"error": refusal.message}, refusal.status, refusal.headers
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_HEAD = do_POST = do_PUT = do_GET

    def log_message(self, *arguments):
        pass
