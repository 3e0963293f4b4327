"""As much of Google Cloud Storage and of the Hugging Face Hub as reading needs."""

import hashlib
import json
import os
import re
from urllib.parse import parse_qsl, quote, unquote

import pytest

from tests.servers import Folders, keep_to_loopback, ranged

PAGE = 4
MISSING = 404, {}, b"{}"


def as_json(value, **headers):
    return 200, {"Content-Type": "application/json", **headers}, json.dumps(value).encode()


class Gcs(Folders):
    def upload(self, folder):
        return f"gs://{self.add(folder)}"

    def answer(self, request):
        found = re.fullmatch(r"(/download)?/storage/v1/b/(\w+)/o/?(.*)", request.path)
        if not found or found[2] not in self.folders:
            return MISSING
        root, key = self.folders[found[2]], unquote(found[3])
        files = {str(p.relative_to(root)): p for p in sorted(root.rglob("*")) if p.is_file()}

        def item(name):
            status = files[name].stat()
            return {
                "name": name,
                "size": str(status.st_size),
                "generation": str(status.st_mtime_ns),
            }

        if key and key not in files:
            return MISSING
        if found[1]:
            headers = {"x-goog-generation": item(key)["generation"]}
            return ranged(request, files[key].read_bytes(), headers)
        if key:
            return as_json(item(key))
        query = dict(parse_qsl(request.query))
        names = [name for name in files if name.startswith(query.get("prefix", ""))]
        start = int(query.get("pageToken", 0))
        more = {"nextPageToken": str(start + PAGE)} if start + PAGE < len(names) else {}
        items = list(map(item, names[start : start + PAGE]))
        return as_json({"kind": "storage#objects", "items": items, **more})


class Hub(Folders):
    """Serves files by way of a redirect to a signed URL, as the Hub does large ones."""

    sha = "5" * 40
    signature = "sig=a%2Fb"
    linked_as = ""
    """The site that its links to further pages name, if that is another, as on a mirror."""

    def upload(self, folder):
        return f"hf://datasets/owner/{self.add(folder)}"

    def answer(self, request):
        path = unquote(request.path)
        found = re.fullmatch(r"/(api/datasets|datasets|cdn)/owner/(\w+)/?(\w*)/?(\w*)/?(.*)", path)
        if not found or found[2] not in self.folders:
            return 404, {"X-Error-Code": "RepoNotFound"}, b"{}"
        area, name, verb, revision, inner = found.groups()
        root = self.folders[name]
        if verb in ("", "revision"):
            return as_json({"id": f"owner/{name}", "sha": self.sha})
        is_known = revision == self.sha or (revision == "main" and verb == "resolve")
        if not is_known or not (root / inner).exists():
            return 404, {"X-Error-Code": "EntryNotFound"}, b"{}"
        if area == "datasets":
            target = quote(path.replace("datasets", "cdn", 1))
            return 302, {"Location": f"{target}?{self.signature}"}, b""
        if area == "cdn":
            if request.query != self.signature:
                return 403, {}, b""
            data = (root / inner).read_bytes()
            return ranged(request, data, {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'})
        query = dict(parse_qsl(request.query))
        depth = query.get("recursive", "").lower()
        paths = sorted((root / inner).glob("**/*" if depth == "true" else "*"))
        start, headers = int(query.get("cursor", 0)), {}
        if start + PAGE < len(paths):
            site = self.linked_as or self.url
            following = f"{site}{request.path}?recursive={depth}&cursor={start + PAGE}"
            headers["Link"] = f'<{following}>; rel="next"'
        return as_json([_entry(p, root) for p in paths[start : start + PAGE]], **headers)


def _entry(path, root):
    content = path.read_bytes() if path.is_file() else b""
    return {
        "type": "file" if path.is_file() else "directory",
        "path": str(path.relative_to(root)),
        "size": len(content),
        "oid": hashlib.sha1(content).hexdigest(),
    }


@pytest.fixture
def gcs(monkeypatch):
    keep_to_loopback(monkeypatch)
    monkeypatch.setenv("NO_GCE_CHECK", "true")  # or Google's libraries ask the metadata host
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    import fsspec.config

    fsspec.config.conf["gs"] = {"token": "anon"}
    monkeypatch.setenv("FSSPEC_GS_TOKEN", "anon")  # for other processes
    with Gcs() as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield server


@pytest.fixture
def hub(monkeypatch):
    keep_to_loopback(monkeypatch)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    from huggingface_hub import HfFileSystem, constants

    with Hub() as server:
        settings = {  # the library reads its environment only once, on import
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_OFFLINE": False,
            "HF_TOKEN_PATH": os.devnull,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value, raising=name != "HF_HUB_DISABLE_XET")
        monkeypatch.setenv("HF_ENDPOINT", server.url)  # for other processes
        for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE", "HF_TOKEN_PATH"):
            monkeypatch.setenv(name, str(settings[name]))
        HfFileSystem.clear_instance_cache()
        yield server
        HfFileSystem.clear_instance_cache()
