"""A Hub on the loopback interface, with as much of the API as the real clients need, and with the real one's limits.

Requests are counted in fixed windows. Large files redirect to signed URLs on another port, which expire. Downloads
and storage have allowances, and a server error is a page of HTML.
"""

import base64
import hashlib
import json
import math
import re
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

WRITE_TOKEN, READ_TOKEN = "hf_write", "hf_read"
EGRESS_REASON = "You have used your monthly download allowance"
STORAGE_REASON = "Private repository storage limit reached, please upgrade your plan"
GATED_REASON = "Please enable access to public gated repositories in your fine-grained token settings"
NARROW_TOKEN = "hf_fine_grained"
IN_GIT = (".md", ".json", ".jsonl", ".yaml", ".py", ".txt", ".csv")
"""The Hub serves these itself."""


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    branches: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)
    history: dict = field(default_factory=dict)
    """Each commit's title and parent."""

    def commit(self, files, branch="main", title="A change by its owner"):
        sha = hashlib.sha1(f"{id(self)} {len(self.commits)} {sorted(files.items())}".encode()).hexdigest()
        self.history[sha] = title, self.branches.get(branch)
        self.commits[sha], self.branches[branch] = dict(files), sha
        return sha

    def log(self, revision="main"):
        """Newest first."""
        sha = self.branches.get(revision, revision)
        return [sha, *self.log(self.history[sha][1])] if sha else []

    def stored(self, ending):
        """The different versions of such files that some branch still reaches, which count towards a quota."""
        reached = (self.commits[sha] for branch in self.branches for sha in self.log(branch))
        return {content for files in reached for name, content in files.items() if name.endswith(ending)}

    def files(self, revision="main"):
        return self.commits[self.branches.get(revision, revision)]


class Refusal(Exception):
    def __init__(self, status, code="", reason="", headers=None):
        self.status, self.code, self.reason, self.headers = status, code, reason, headers or {}


class Server(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub, self.url = hub, f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # killed clients drop their connections


class Hub:
    def __init__(self):
        self.lock = threading.Lock()
        self.reset()
        self.url, self.storage_url = Server(self).url, Server(self).url

    def reset(self):
        self.repos = {}
        self.sent = Counter()
        """Bytes, by file."""
        self.requests = Counter()
        """By kind: api, resolvers or storage."""
        self.refused = Counter()
        """By status."""
        self.fault = lambda method, path: None  # may return a status to answer with, "cut", or "page" for HTML with 200
        self.limits, self.window_seconds = {"api": 1000, "resolvers": 5000}, 300
        self.signed_seconds, self.egress_bytes, self.storage_bytes = 3600, math.inf, math.inf
        self.uses_xet = False
        """Whether weights must go through Xet, of which only the refusal of a token is served."""
        self.clock = time.monotonic
        self._windows = {}

    def admit(self, kind):
        """Count a request, and return the headers that say what is left of its window."""
        with self.lock:
            self.requests[kind] += 1
            if kind not in self.limits:
                return {}
            now, limit = self.clock(), self.limits[kind]
            ends, used = self._windows.get(kind, (now, 0))
            ends, used = self._windows[kind] = (ends, used + 1) if now < ends else (now + self.window_seconds, 1)
        wait = math.ceil(ends - now)
        headers = {
            "RateLimit": f'"{kind}";r={max(0, limit - used)};t={wait}',
            "RateLimit-Policy": f'"fixed window";"{kind}";q={limit};w={self.window_seconds}',
        }
        if used > limit:
            raise Refusal(429, "", f"You have reached your {kind} rate limit", headers | {"Retry-After": wait})
        return headers

    def check_storage(self, more):
        stored = (content for (kind, _), repo in self.repos.items() if kind == "models" for content in repo.stored(""))
        if self.storage_bytes < math.inf and more + sum(map(len, stored)) > self.storage_bytes:
            raise Refusal(403, "", STORAGE_REASON)

    def add(self, kind, name, files, **options):
        repo = self.repos[kind, name] = Repo(**options)
        repo.commit(files, title="initial commit")
        return repo

    def add_dataset(self, name, folder, **options):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        return self.add("datasets", name, files, **options)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        url = urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.hub, self.window = self.server.hub, {}
        self.fault = self.hub.fault(self.command, url.path)
        is_storage = self.server.url == self.hub.storage_url
        try:
            self.window = self.hub.admit("storage" if is_storage else "resolvers" if "/resolve/" in url.path else "api")
            if isinstance(self.fault, int):
                raise Refusal(self.fault)
            if self.fault == "page":
                return self.reply(b"<html>Log in to this network</html>", 200, {"Content-Type": "text/html"})
            (self.signed if is_storage else self.route)(unquote(url.path))
        except Refusal as refusal:
            self.refuse(refusal, is_storage)

    def refuse(self, refusal, is_storage):
        with self.hub.lock:
            self.hub.refused[refusal.status] += 1
        if is_storage or refusal.status >= 500:
            page = f"<!DOCTYPE html><html><body><h1>{refusal.status}</h1>{refusal.reason}</body></html>"
            return self.reply(page.encode(), refusal.status, {"Content-Type": "text/html"})
        headers = {"X-Error-Code": refusal.code, "X-Error-Message": refusal.reason, **refusal.headers}
        content = {"error": refusal.reason or refusal.code or "refused"}
        return self.reply(content, refusal.status, {name: value for name, value in headers.items() if value})

    do_GET = do_HEAD = do_POST = do_DELETE = serve

    def reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **self.window, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.fault == "cut":
            content, self.close_connection = content[: len(content) // 2], True
        if self.command != "HEAD":
            self.wfile.write(content)

    def route(self, path):
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if match := re.fullmatch(r"/(datasets/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path):
            return self.resolve("datasets" if match[1] else "models", match[2], match[3], match[4])
        match = re.fullmatch(r"/api/(models|datasets)/([^/]+/[^/]+)(?:/([\w-]+)/(refs/\w+/\w+|[^/]+)(?:/(.*))?)?", path)
        if not match:
            raise Refusal(404, "RepoNotFound")
        kind, name, action, revision, folder = match.groups()
        repo = self.repo(kind, name)
        if action in ("branch", "preupload", "commit", "super-squash") and self.token != WRITE_TOKEN:
            raise Refusal(403, "")
        if action == "branch" and self.command == "DELETE":
            del repo.branches[revision]
            return self.reply({})
        if action == "branch":
            repo.branches.setdefault(revision, repo.branches["main"])
            return self.reply({})
        sha = self.sha(repo, revision or "main")
        files = repo.commits[sha]
        if action == "preupload":
            asked = json.loads(self.body)["files"]
            modes = ["lfs" if self.hub.uses_xet and not file["path"].endswith(IN_GIT) else "regular" for file in asked]
            answers = [
                {**file, "uploadMode": mode, "shouldIgnore": False} for file, mode in zip(asked, modes, strict=True)
            ]
            return self.reply({"files": answers})
        if action == "xet-write-token":
            self.hub.check_storage(1)
            raise Refusal(404)
        if action == "commits":
            same = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
            return self.reply([{"id": own, "title": repo.history[own][0], **same} for own in repo.log(sha)])
        if action == "super-squash":
            del repo.branches[revision]
            repo.commit(files, revision, json.loads(self.body)["message"])
            return self.reply({})
        if action == "commit":
            self.hub.check_storage(sum(map(len, self.changed({}, deleting=False).values())))
            sha = repo.commit(self.changed(files), revision, json.loads(self.body.splitlines()[0])["value"]["summary"])
            return self.reply({"commitUrl": f"{self.hub.url}/{name}/commit/{sha}", "commitOid": sha})
        if action == "tree":
            return self.reply(self.tree(files, folder, self.query.get("recursive", [""])[0].lower() == "true"))
        if action == "paths-info":
            asked = parse_qs(self.body.decode())["paths"]
            return self.reply([entry for entry in self.tree(files, None, True) if entry["path"] in asked])
        siblings = [{"rfilename": file} for file in files]
        return self.reply({"id": name, "sha": sha, "private": repo.private, "siblings": siblings})

    def repo(self, kind, name):
        repo = self.hub.repos.get((kind, name))
        if repo is None or (repo.private and self.token not in (WRITE_TOKEN, READ_TOKEN)):
            raise Refusal(404, "RepoNotFound")
        return repo

    def sha(self, repo, revision):
        if (sha := repo.branches.get(revision, revision)) not in repo.commits:
            raise Refusal(404, "RevisionNotFound")
        return sha

    def create(self, wish):
        if self.token != WRITE_TOKEN:
            raise Refusal(403 if self.token == READ_TOKEN else 401, "")
        name = f"{wish.get('organization') or 'me'}/{wish['name']}"
        exists = ("models", name) in self.hub.repos
        if not exists:
            self.hub.add("models", name, {}, private=wish.get("visibility") == "private" or bool(wish.get("private")))
        self.reply({"url": f"{self.hub.url}/{name}"}, 409 if exists else 200)

    def changed(self, files, deleting=True):
        files = dict(files)
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile" and deleting:
                del files[line["value"]["path"]]
        return files

    def tree(self, files, folder, recursive):
        prefix, entries = f"{folder}/" if folder else "", {}
        for path, content in files.items():
            if path.startswith(prefix):
                parts = path.removeprefix(prefix).split("/")
                for depth in range(1, len(parts) + 1 if recursive else 2):
                    name, is_file = prefix + "/".join(parts[:depth]), depth == len(parts)
                    kind = {"type": "file", "size": len(content)} if is_file else {"type": "directory"}
                    entries[name] = {"path": name, "oid": hashlib.sha1(content).hexdigest(), **kind}
        if folder and not entries:
            raise Refusal(404, "EntryNotFound")
        return list(entries.values())

    def resolve(self, kind, name, revision, path):
        repo = self.repo(kind, name)
        sha = self.sha(repo, revision)
        if repo.gated and self.token not in (WRITE_TOKEN, READ_TOKEN):
            raise Refusal(403, "", GATED_REASON) if self.token == NARROW_TOKEN else Refusal(401, "GatedRepo")
        if (content := repo.commits[sha].get(path)) is None:
            raise Refusal(404, "EntryNotFound")
        if self.hub.sent.total() >= self.hub.egress_bytes:
            raise Refusal(402, "EgressLimitReached", EGRESS_REASON)
        etag, headers = f'"{hashlib.sha1(content).hexdigest()}"', {"X-Repo-Commit": sha}
        if path.endswith(IN_GIT):
            return self.send_file(path, content, headers | {"ETag": etag})
        signed = f"/signed/{kind}/{name}/{sha}/{quote(path)}?Expires={self.hub.clock() + self.hub.signed_seconds}"
        linked = {"Location": self.hub.storage_url + signed, "X-Linked-Etag": etag, "X-Linked-Size": len(content)}
        return self.reply(b"", 302, headers | linked)

    def signed(self, path):
        if self.token:
            raise Refusal(400, "", "A token must not leave the Hub")
        if self.hub.clock() > float(self.query["Expires"][0]):
            raise Refusal(403)
        kind, name, sha, path = re.fullmatch(r"/signed/(\w+)/([^/]+/[^/]+)/(\w+)/(.+)", path).groups()
        if (repo := self.hub.repos.get((kind, name))) is None or sha not in repo.commits:
            raise Refusal(403)
        self.send_file(path, repo.commits[sha][path], {})

    def send_file(self, path, content, headers):
        status = 200
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, last = int(wanted[1]), min(int(wanted[2] or len(content)), len(content) - 1)
            headers["Content-Range"] = f"bytes {start}-{last}/{len(content)}"
            status, content = 206, content[start : last + 1]
        if self.command == "GET":
            with self.hub.lock:
                self.hub.sent[path] += len(content) // (2 if self.fault == "cut" else 1)
        self.reply(content, status, headers)
