"""Who is calling, on HTTP and gRPC alike: whether they hold a key, and whose prefix cache they share."""

import hashlib
import hmac
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

SALT_HEADER = "x-cache-salt"


@dataclass(frozen=True)
class KeyHeader:
    """A header in which a client may send an --api-key."""

    name: str
    scheme: str = ""  # the word before the key, if there is one

    def read(self, headers: Mapping[str, str]) -> str:
        given = headers.get(self.name.lower(), "")
        scheme, _, key = given.partition(" ") if self.scheme else ("", "", given)
        return key.strip() if scheme.lower() == self.scheme.lower() else ""

    def has_one_of(self, keys: Collection[str], headers: Mapping[str, str]) -> bool:
        given = _raw(self.read(headers))
        return sum(hmac.compare_digest(given, _raw(key)) for key in keys) > 0


BEARER = KeyHeader("Authorization", "Bearer")
X_API_KEY = KeyHeader("x-api-key")


@dataclass(frozen=True)
class Caller:
    """Credentials count whether or not this server checks them, since a gateway in front of it may."""

    credentials: tuple[str, ...] = field(default=(), repr=False)
    salt: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> Self:
        """From HTTP's headers or gRPC's metadata."""
        given = {BEARER.read(headers) or headers.get("authorization", ""), X_API_KEY.read(headers)}
        return cls(tuple(sorted(given - {""})), headers.get(SALT_HEADER))

    def cache_scope(self, request_salt: str | None) -> str:
        """Requests share cached prefixes only if this is equal."""
        salts = [salt for salt in (self.salt, request_salt) if salt]
        return hashlib.sha256(ascii((self.credentials, salts)).encode()).hexdigest()


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
