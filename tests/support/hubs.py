"""The Hugging Face Hub on loopback, with a second server that stands in for its CDN."""

import hashlib
import json
import re
from urllib.parse import parse_qs, quote, unquote, urlsplit

from huggingface_hub import constants
from servers import Server

TOKEN = "hf_dummy0123456789dummy"
LARGE = 1000  # Files of this size or more are kept in LFS, and served by the CDN.

_REPO = r"(?P<name>[^/]+/[^/]+)"
_API = re.compile(
    rf"/api/(?P<kind>\w+)/{_REPO}(/(?P<route>revision|tree)/(?P<rev>[^/]+)(/(?P<path>.+))?)?"
)
_FILE = re.compile(
    rf"(?P<cached>/api/resolve-cache)?/((?P<kind>datasets|spaces)/)?{_REPO}"
    r"/resolve/(?P<rev>[^/]+)/(?P<path>.+)"
)


def blob_id(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


class Hub:
    def __init__(self):
        self.site, self.cdn = Server(), Server()
        self.site.fault, self.cdn.fault = self.answer, self.check_link
        self.revisions = {}  # The commit of each repository's branches and commits.
        self.commits = {}
        self.renamed = {}
        self.guarded = {}  # The error's code, for repositories that need the token.
        self.gated = set()  # Repositories whose card and listing are open, and files are not.
        self.page_size = 1000
        self.line_end = "\n"  # In LFS pointers.
        self.signature = 0  # Links with any other have expired.
        self.signs_ranges = False
        self.fault = lambda request: None
        self.cdn_fault = lambda request: None

    def __enter__(self):
        self.site.__enter__(), self.cdn.__enter__()
        return self

    def __exit__(self, *exc_info):
        self.site.__exit__(), self.cdn.__exit__()

    def stand_in(self, monkeypatch, folder):
        """Aims huggingface_hub here, with no token, in this process and in those that it starts."""
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_OIDC_RESOURCE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", self.site.url)
        monkeypatch.setenv("HF_TOKEN_PATH", str(folder / "token"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        for name, value in {
            "ENDPOINT": self.site.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.site.url
            + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_TOKEN_PATH": str(folder / "token"),
            "HF_STORED_TOKENS_PATH": str(folder / "stored_tokens"),
            "AGENT_HARNESSES_PATH": str(folder / "harnesses"),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value, raising=False)

    def push(self, files, repo="datasets/own/set", branch="main"):
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit] = {
            name: (data, hashlib.sha256(data).hexdigest()) for name, data in files.items()
        }
        self.revisions.setdefault(repo, {}).update({branch: commit, commit: commit})
        return commit

    @property
    def api_calls(self):
        return sum("/resolve/" not in request.path for request in self.site.requests)

    @property
    def resolves(self):
        return sum(not request.path.startswith("/api/") for request in self.site.requests)

    def answer(self, request):
        if fault := self.fault(request):
            return fault
        url = urlsplit(request.path)
        match = _FILE.fullmatch(url.path) or _API.fullmatch(url.path)
        if match is None:
            return 404
        repo = f"{match['kind'] or 'models'}/{match['name']}"
        if repo in self.renamed:
            return 307, {"Location": request.path.replace(match["name"], self.renamed[repo], 1)}
        has_token = request.headers.get("Authorization") == f"Bearer {TOKEN}"
        if repo not in self.revisions or (repo in self.guarded and not has_token):
            return 401, {"X-Error-Code": self.guarded.get(repo, "RepoNotFound")}
        commit = self.revisions[repo].get(unquote(match["rev"] or "main"))
        if commit is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}
        path = unquote(match["path"] or "")
        if match.re is _FILE and repo in self.gated and path != "README.md" and not has_token:
            return 403 if "Authorization" in request.headers else 401, {"X-Error-Code": "GatedRepo"}
        if match.re is _FILE:
            return self.resolve(request, match, commit, path)
        if match["route"] == "tree":
            return self.tree(url, commit, path)
        return 200, {}, json.dumps({"id": match["name"], "sha": commit}).encode()

    def resolve(self, request, match, commit, path):
        headers = {"X-Repo-Commit": commit, "RateLimit": '"resolvers";r=2999;t=200'}
        if path not in self.commits[commit]:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}
        data, sha = self.commits[commit][path]
        if len(data) >= LARGE:
            link = f"{self.cdn.put(sha, data)}?Signature={self.signature}"
            if self.signs_ranges and "Range" in request.headers:
                link += f"&Range={request.headers['Range']}"
            linked = {"X-Linked-Etag": f'"{sha}"', "X-Linked-Size": len(data)}
            return 302, headers | linked | {"Location": link}
        if not match["cached"]:
            target = "/api/resolve-cache" + request.path.replace(match["rev"], commit, 1)
            return 307, headers | {"X-Linked-Etag": f'"{blob_id(data)}"', "Location": target}
        headers["ETag"] = f'"{blob_id(data)}"'
        if "Range" not in request.headers:
            return 200, headers, data
        first, _, last = request.headers["Range"].removeprefix("bytes=").partition("-")
        part = data[int(first) : int(last or len(data)) + 1]
        headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
        return (206, headers, part) if part else 416

    def tree(self, url, commit, folder):
        query, inside = parse_qs(url.query.lower()), folder + "/" * bool(folder)
        entries = {}
        for path, (data, sha) in sorted(self.commits[commit].items()):
            if path.startswith(inside):
                for at in (at for at in range(len(inside), len(path)) if path[at] == "/"):
                    entries[path[:at]] = {"type": "directory", "oid": "0" * 40, "size": 0}
                lines = "version https://git-lfs.github.com/spec/v1", f"oid sha256:{sha}"
                pointer = self.line_end.join([*lines, f"size {len(data)}", ""]).encode()
                oid = blob_id(pointer if len(data) >= LARGE else data)
                entries[path] = {"type": "file", "oid": oid, "size": len(data)}
        if not entries:
            return 404, {"X-Error-Code": "EntryNotFound"}
        deep = query.get("recursive") == ["true"]
        rows = [e | {"path": p} for p, e in entries.items() if deep or "/" not in p[len(inside) :]]
        start, headers = int(query.get("cursor", [0])[0]), {}
        if (end := start + self.page_size) < len(rows):
            following = f"expand=false&recursive={str(deep).lower()}&cursor={quote(str(end))}"
            headers["Link"] = f'<{self.site.url}{url.path}?{following}>; rel="next"'
        return 200, headers, json.dumps(rows[start:end]).encode()

    def check_link(self, request):
        if fault := self.cdn_fault(request):
            return fault
        query = parse_qs(urlsplit(request.path).query)
        asked = [request.headers.get("Range")]
        is_valid = (
            query["Signature"] == [str(self.signature)] and query.get("Range", asked) == asked
        )
        return None if is_valid else 403
