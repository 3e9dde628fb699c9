"""Who may use the server. A web page in the user's browser can reach loopback too, and may not."""

import ipaddress
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

from tunesmith.server.protocol import ApiError


def is_loopback(host: str) -> bool:
    """Whether a name or an address can only mean this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True, slots=True)
class Access:
    """The checks on a request's headers."""

    key: str | None

    def check_origin(self, headers: Mapping[str, str]) -> None:
        """Refuse other sites' pages, and without a key, other names, as in DNS rebinding."""
        host, origin = headers.get("host", ""), headers.get("origin")
        try:
            is_known = bool(self.key) or is_loopback(urlsplit(f"//{host}").hostname or "")
        except ValueError:
            is_known = False
        if not is_known:
            message = "This server answers only to localhost. For other names, set its --api-key."
            raise ApiError(403, message, "host_not_allowed")
        if origin not in (None, f"http://{host}", f"https://{host}"):
            raise ApiError(403, "Pages of other origins may not call it.", "origin_not_allowed")

    def check_key(self, headers: Mapping[str, str]) -> None:
        """Refuse a request that lacks the key, if there is one."""
        sent = headers.get("authorization", "").partition(" ")[2].encode("latin-1")
        if self.key and not secrets.compare_digest(sent, self.key.encode()):
            raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
