"""A URL, split into what may be shown and what may only be sent."""

import re
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from urllib.parse import quote, unquote

_BUCKETS = ("s3", "gs", "hf")
_WEB = ("http", "https")
_ALIASES = {"gcs": "gs", "s3a": "s3"}
# People paste passwords with "/", "?" or "#" in them. A colon that no port follows gives one away,
# and a bucket has no port.
_WEB_LOGIN = re.compile(r"(?:[^/?#:\[]*:(?![0-9]*(?:[/?#]|$))[^@]*)?[^/?#]*@")
_BUCKET_LOGIN = re.compile(r"(?:[^/:]*:[^@]*)?[^/]*@")


@dataclass(frozen=True, slots=True, repr=False)
class Url:
    """A URL in parts.

    As text it is the address alone, since the login and the query may be secrets.
    """

    scheme: str
    login: str
    host: str
    path: str
    """The path as it is sent: escaped on the web, and literal in a bucket."""
    query: str

    @classmethod
    def parse(cls, text: str) -> "Url":
        scheme, _, rest = text.partition("://")
        scheme = _ALIASES.get(scheme.lower(), scheme.lower())
        found = (_BUCKET_LOGIN if scheme in _BUCKETS else _WEB_LOGIN).match(rest)
        login = found[0] if found else ""
        rest = rest.removeprefix(login)
        if scheme in _WEB:
            rest, _, query = rest.partition("#")[0].partition("?")
        else:  # in a bucket a "?" is a wildcard, unless it starts `key=value`
            mark = r"\?(?=[\w.-]+=)" if scheme in _BUCKETS else r"\?"
            rest, query, *_ = *re.split(mark, rest, maxsplit=1), ""
        host, _, path = rest.partition("/")
        return cls(scheme, login.removesuffix("@"), host, path, query)

    def __repr__(self) -> str:
        return f"{self.site}/{self.name}" if self.path else self.site

    @property
    def is_web(self) -> bool:
        return self.scheme in _WEB

    @property
    def site(self) -> str:
        return f"{self.scheme}://{self.host}"

    @property
    def name(self) -> str:
        """The path as a person would write it."""
        return unquote(self.path) if self.is_web else self.path

    @property
    def address(self) -> str:
        return str(UrlPath(str(self)))

    @property
    def with_secrets(self) -> str:
        """What `parse` takes. It must never be shown."""
        login, query = self.login and f"{self.login}@", self.query and f"?{self.query}"
        return f"{self.scheme}://{login}{self.host}/{self.path}{query}"

    def at(self, name: str) -> "Url":
        """Another place on the same site, with the same credentials."""
        return replace(self, path=quote(name) if self.is_web else name)

    def child(self, name: str) -> "Url":
        below = quote(name) if self.is_web else name
        return replace(self, path=f"{self.path.rstrip('/')}/{below}".lstrip("/"))


class UrlPath(PurePosixPath):
    """An address as a path, which would otherwise fold the two slashes of `s3://` into one."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)


def is_url(source: str) -> bool:
    return "://" in source


def shown(source: str) -> str:
    """A path as it is, or a URL without its login and its query."""
    return str(Url.parse(source)) if is_url(source) else source
