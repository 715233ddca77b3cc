"""A Hub on the loopback interface, with as much of the API as the real clients need."""

import base64
import hashlib
import json
import re
import threading
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

WRITE_TOKEN, READ_TOKEN = "hf_write", "hf_read"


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
    pass


class Hub(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.repos = {}
        self.sent = Counter()
        self.fault = lambda method, path: None  # may return a status to answer with, or "cut"

    def add(self, kind, name, files, **options):
        repo = self.repos[kind, name] = Repo(**options)
        repo.commit(files, title="initial commit")
        return repo

    def add_dataset(self, name, folder, **options):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        return self.add("datasets", name, files, **options)

    def handle_error(self, request, client_address):
        pass  # killed clients drop their connections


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
        self.fault = self.server.fault(self.command, url.path)
        try:
            if isinstance(self.fault, int):
                raise Refusal(self.fault, "")
            self.route(unquote(url.path))
        except Refusal as refusal:
            status, code = refusal.args
            self.reply({"error": code or "refused"}, status, {"X-Error-Code": code} if code else {})

    do_GET = do_HEAD = do_POST = do_DELETE = serve

    def reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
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
            return self.download(self.repo("datasets" if match[1] else "models", match[2]), match[3], match[4])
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
            return self.reply({"files": [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in asked]})
        if action == "commits":
            same = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
            return self.reply([{"id": own, "title": repo.history[own][0], **same} for own in repo.log(sha)])
        if action == "super-squash":
            del repo.branches[revision]
            repo.commit(files, revision, json.loads(self.body)["message"])
            return self.reply({})
        if action == "commit":
            sha = repo.commit(self.changed(files), revision, json.loads(self.body.splitlines()[0])["value"]["summary"])
            return self.reply({"commitUrl": f"{self.server.url}/{name}/commit/{sha}", "commitOid": sha})
        if action == "tree":
            return self.reply(self.tree(files, folder, self.query.get("recursive", [""])[0].lower() == "true"))
        if action == "paths-info":
            asked = parse_qs(self.body.decode())["paths"]
            return self.reply([entry for entry in self.tree(files, None, True) if entry["path"] in asked])
        siblings = [{"rfilename": file} for file in files]
        return self.reply({"id": name, "sha": sha, "private": repo.private, "siblings": siblings})

    def repo(self, kind, name):
        repo = self.server.repos.get((kind, name))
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
        exists = ("models", name) in self.server.repos
        if not exists:
            self.server.add(
                "models", name, {}, private=wish.get("visibility") == "private" or bool(wish.get("private"))
            )
        self.reply({"url": f"{self.server.url}/{name}"}, 409 if exists else 200)

    def changed(self, files):
        files = dict(files)
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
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

    def download(self, repo, revision, path):
        sha = self.sha(repo, revision)
        if repo.gated and self.token not in (WRITE_TOKEN, READ_TOKEN):
            raise Refusal(401, "GatedRepo")
        if (content := repo.commits[sha].get(path)) is None:
            raise Refusal(404, "EntryNotFound")
        status, headers = 200, {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "X-Repo-Commit": sha}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, last = int(wanted[1]), min(int(wanted[2] or len(content)), len(content) - 1)
            headers["Content-Range"] = f"bytes {start}-{last}/{len(content)}"
            status, content = 206, content[start : last + 1]
        if self.command == "GET":
            self.server.sent[path] += len(content)
        self.reply(content, status, headers)
