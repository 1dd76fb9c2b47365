"""The Hugging Face Hub's repositories, over HTTP, each at one commit.

huggingface_hub finds the endpoint and the token. Its own reads make several API calls for each
range, and the Hub allows only a few hundred of those in five minutes.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote
from urllib.request import getproxies, proxy_bypass

from aiohttp import ClientResponse, ClientSession
from huggingface_hub import HfFileSystem, constants
from huggingface_hub.utils import get_token_to_send  # type: ignore[attr-defined]
from yarl import URL

from asyncpipe.engine.context import Context
from asyncpipe.storage.backends.base import Backend, Info, ListPage, ListQuery
from asyncpipe.storage.backends.commits import OptionsWithCommits
from asyncpipe.storage.backends.filesystem import Filesystem
from asyncpipe.storage.backends.http import Http, OpenResponse, open_session
from asyncpipe.storage.backends.hub_tokens import BAD_TOKEN, with_trimmed_token
from asyncpipe.storage.faults import PermanentError, TransientError
from asyncpipe.storage.urls import redact

_URL = re.compile(
    r"hf://(?:(model|dataset|space|kernel)s/)?+([\w.-]+/[\w.-]+)"
    r"(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(.*))?",
    re.DOTALL,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_REPO_IN_ADDRESS = re.compile(
    r"/(?:api/(?:resolve-cache/)?)?(?:models/)?((?:datasets/|spaces/)?[^/]+/[^/]+)"
    r"/(?:resolve|revision|tree)/"
)
_FEW_FOLDERS = 8
_WHOLE_TREE = "recursive=true"
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


async def connect(ctx: Context, scheme: str, options: Mapping[str, Any]) -> Backend:
    options = with_trimmed_token(options)

    def settings() -> tuple[HfFileSystem, dict[str, str]]:
        fs = HfFileSystem(**options, skip_instance_cache=True)
        site = URL(fs.endpoint)
        proxy = None if proxy_bypass(site.host or "") else getproxies().get(site.scheme)
        return fs, {"proxy": proxy} if proxy else {}

    fs, proxy = await ctx.threads.run(settings)
    return Hub(ctx, *await open_session(proxy), fs, options)


def at_commit(url: str, options: Mapping[str, Any], commits: dict[str, str]) -> str:
    """The URL with the loader's commit filled in, for huggingface_hub's filesystem. Blocks."""
    if with_trimmed_token(options) != options:  # The archive is opened with these as they are.
        raise PermanentError(BAD_TOKEN)
    file = _HubPath.parse(url)
    if _COMMIT.fullmatch(file.revision):
        return url
    if file.root not in commits:
        api = HfFileSystem(**options)._api
        about = api.repo_info(file.repo, revision=file.revision, repo_type=file.kind, timeout=60)
        if not about.sha:
            raise PermanentError(f"{api.endpoint} named no commit. Check HF_ENDPOINT")
        commits.setdefault(file.root, about.sha)
    return f"hf://{file.repo_path}@{commits[file.root]}/{file.path}"


class _HubPath(NamedTuple):
    kind: str
    repo: str
    revision: str
    path: str

    @classmethod
    def parse(cls, url: str) -> "_HubPath":
        if (match := _URL.fullmatch(url)) is None:
            raise PermanentError(
                "a URL on the Hub looks like hf://datasets/owner/name@revision/path, where the "
                "revision is optional, and only the path may have wildcards"
            )
        kind, repo, revision, path = match.groups("")
        return cls(kind or "model", repo, unquote(revision) or "main", path.strip("/"))

    @property
    def repo_path(self) -> str:
        return self.repo if self.kind == "model" else f"{self.kind}s/{self.repo}"

    @property
    def root(self) -> str:
        """Saved states hold this, so its form must never change."""
        return f"hf://{self.kind}s/{self.repo}@{quote(self.revision, safe='')}"


class Hub(Http):
    immutable = True

    def __init__(
        self, ctx: Context, session: ClientSession, proxy: Any, fs: HfFileSystem, options: Any
    ) -> None:
        super().__init__(ctx, session, proxy)
        self._commits = ctx.memo.commits
        if isinstance(options, OptionsWithCommits):
            self._commits |= options.commits | self._commits
        self._endpoint = fs.endpoint.rstrip("/")
        self._token = fs.token
        self._filesystem = Filesystem(ctx, "hf", options)
        self._rate_limits.add(URL(self._endpoint))

    async def stat(self, url: str) -> Info:
        file = _HubPath.parse(url)
        if not file.path:
            raise IsADirectoryError("it is a folder")
        link = self._redirects.get(self._address(file))
        return link.info if link is not None else await self._stat_by_get(url)

    async def former_version(self, url: str) -> str | None:
        """The blob id from the API. `_identify` computes another if an LFS pointer is unusual."""
        file = _HubPath.parse(url)
        fixed = file._replace(revision=self._commit(file) or file.revision)
        return (await self._filesystem.stat(f"{fixed.root}/{file.path}")).version

    async def pin(self, url: str) -> dict[str, str]:
        """Fixes the loader's commit of its repository, and gives its entry in `memo.commits`."""
        folder = _HubPath.parse(url)
        async with self._redirects.lock(folder.root):
            if self._commit(folder) is None:
                about, _ = await self._call(folder, "revision", folder.revision, "", "expand=sha")
                self._set_commit(folder, about.get("sha"))
        return {root: commit for root, commit in self._commits.items() if root == folder.root}

    async def page(self, query: ListQuery) -> ListPage:
        await self.pin(query.folder)
        folder = _HubPath.parse(query.folder)
        wanted = query.token or (_WHOLE_TREE if query.deep else "recursive=false")
        commit = self._commit(folder) or ""
        entries, following = await self._call(folder, "tree", commit, folder.path, wanted)
        page, inside = ListPage(next=following), f"{folder.path}/" if folder.path else ""
        for entry in entries:
            if not entry["path"].startswith(inside):  # The listed path is a file, not a folder.
                continue
            name, size = entry["path"].removeprefix(inside), entry.get("size")
            if entry["type"] == "directory":
                page.folders.append(name)
            else:
                page.add_file(name, query.folder + name, size, f"{size}:{entry['oid']}")
        if query.deep or "recursive=true" in wanted.lower():
            page.folders.clear()
        elif query.nested and query.token is None:
            # Listing the whole tree, at 1,000 entries a call, is cheaper than a call per folder.
            below = sum(name.startswith(query.stem) for name in page.folders)
            if below > _FEW_FOLDERS:
                return ListPage(next=_WHOLE_TREE)
        return page

    async def _open(
        self, url: str, start: int, end: int | None, known: Info | None
    ) -> OpenResponse:
        file = _HubPath.parse(url)
        if self._commit(file) is None:
            async with self._redirects.lock(file.root):
                if self._commit(file) is None:  # The first file's reply names the commit.
                    moving = self._address(file)
                    reply = await self._get_origin(moving, start, end)
                    try:
                        self._set_commit(file, _first_header(reply.response, "X-Repo-Commit"))
                    except PermanentError:
                        reply.response.close()
                        raise
                    self._redirects.put(self._address(file), self._redirects.get(moving))
                    self._redirects.put(moving, None)
                    return reply
        # Skips `Http._open`'s error for an expired link, since the Hub's links can be renewed.
        return await self._follow(self._address(file), start, end, reuse=True)

    def _commit(self, file: _HubPath) -> str | None:
        return file.revision if _COMMIT.fullmatch(file.revision) else self._commits.get(file.root)

    def _set_commit(self, file: _HubPath, commit: str | None) -> None:
        if not commit:
            raise PermanentError(f"{self._endpoint} named no commit. Check HF_ENDPOINT")
        self._commits.setdefault(file.root, commit)

    def _address(self, file: _HubPath) -> str:
        revision = quote(self._commit(file) or file.revision, safe="")
        return f"{self._endpoint}/{quote(file.repo_path)}/resolve/{revision}/{quote(file.path)}"

    def _target(self, url: str) -> URL:
        return URL(url, encoded=True)  # Or a revision's %2F may become a slash.

    async def _call(
        self, folder: _HubPath, route: str, revision: str, path: str, query: str
    ) -> tuple[Any, str | None]:
        """The API's answer, and the query that gives the next page of it."""
        tail = "/".join(quote(part, safe="") for part in (route, revision, path) if part)
        url = f"{self._endpoint}/api/{folder.kind}s/{quote(folder.repo)}/{tail}?{query}"
        headers = {"Accept-Encoding": "gzip"}
        async with await self._request("GET", url, headers, auto_decompress=True) as response:
            text = await response.read()
        # Only the query: a mirror's links may name the Hub itself.
        following = re.search(r'\?([^>]*)>;\s*rel="?next', response.headers.get("Link", ""))
        try:
            return json.loads(text), following and following[1]
        except ValueError:
            raise PermanentError(f"{self._endpoint} sent no JSON. Check HF_ENDPOINT") from None

    async def _request(
        self, method: str, url: str, headers: dict[str, str], **options: Any
    ) -> ClientResponse:
        if constants.HF_HUB_OFFLINE:
            raise PermanentError("HF_HUB_OFFLINE is set")
        # Some tokens are renewed, so get it each time. aiohttp drops it on a cross-host redirect.
        if url.startswith(f"{self._endpoint}/") and (
            token := await self._threads.run(get_token_to_send, self._token)
        ):
            headers = headers | {"Authorization": f"Bearer {token}"}
        return await super()._request(method, url, headers, **options)

    def _http_error(self, response: ClientResponse, detail: str) -> OSError:
        code, status = response.headers.get("X-Error-Code"), f"HTTP {response.status}"
        sent = response.request_info.headers.get("Authorization", "").removeprefix("Bearer ")
        if code == "GatedRepo":
            repo = _REPO_IN_ADDRESS.search(response.url.path)
            page = f"at {redact(self._endpoint)}/{repo[1]}" if repo else "on the Hub"
            if response.status == 403 and sent:
                return PermissionError(
                    f"{status}. The repository is gated, and the token has no access: accept its "
                    f"terms {page}, wait for any approval, and let the token read gated "
                    "repositories."
                )
            return PermissionError(
                f"{status}. The repository is gated: accept its terms {page}, and {_LOG_IN}."
            )
        if code == "RevisionNotFound":
            return PermanentError(
                f"{status}. The repository has no such revision, or no longer has the commit at "
                "which this run began. In that case start without its state, and call set_epoch()."
            )
        if code == "RepoNotFound" or response.status == 401:
            return PermissionError(
                f"{status}. There is no such repository, or it is private and needs a valid token: "
                f"{_LOG_IN}. A dataset's URL begins with hf://datasets/."
            )

        def without_token(text: str) -> str:  # A proxy's or a mirror's error may quote the request.
            return text.replace(sent, "...") if sent else text

        error = super()._http_error(response, without_token(detail))
        if message := response.headers.get("X-Error-Message"):
            error.args = (f"{without_token(message)} ({error})",)
        if response.status == 429 and not sent:
            error.args = (f"{error}. The Hub allows more with a token: {_LOG_IN}",)
        return error

    def _identify(self, response: ClientResponse, reply: Info) -> Info:
        """The version is the size and git's blob id, as in listings, saved states and caches."""
        etag = _first_header(response, "X-Linked-Etag") or response.headers.get("ETag", "")
        blob, size = etag.removeprefix("W/").strip('"'), reply.size
        if not blob:
            return reply
        stated = _first_header(response, "X-Linked-Size") or ""
        if stated.isdigit() and not reply.encoding:
            if size not in (None, int(stated)):
                raise TransientError(f"it has {stated} bytes, but its link leads to {size}")
            size = int(stated)
        if len(blob) == 64:  # An LFS file's SHA-256. Git's blob is the pointer file that names it.
            text = f"version https://git-lfs.github.com/spec/v1\noid sha256:{blob}\nsize {size}\n"
            pointer = f"blob {len(text)}\0{text}".encode()
            blob = hashlib.sha1(pointer, usedforsecurity=False).hexdigest()
        return Info(f"{size}:{blob}", size, encoding=reply.encoding)


def _first_header(response: ClientResponse, header: str) -> str | None:
    values = (reply.headers.get(header) for reply in (*response.history, response))
    return next(filter(None, values), None)
