"""Who may call: keys, and web pages of other origins. docs/security.md gives the rules."""

import hmac
import ipaddress
from pathlib import Path

from aiohttp import web

from greenroom.spec.errors import RequestError, SetupError
from greenroom.spec.keys import Tenant, key_digest, load_key_file
from greenroom.spec.options import AccessOptions

# A key file cannot give these names.
SOLE_TENANT = Tenant("")
ADMIN = Tenant("(admin)")


class Access:
    def __init__(self, options: AccessOptions) -> None:
        self._options = options
        self._needs_key = bool(options.api_keys or options.key_file)
        self._tenants: dict[bytes, Tenant] = {}
        self.load_keys()

    def load_keys(self) -> int:
        """Returns how many there are. After an error the earlier ones still hold."""
        options = self._options
        tenants = dict.fromkeys(options.api_keys, SOLE_TENANT)
        if options.key_file:
            tenants |= load_key_file(Path(options.key_file))
        if options.admin_key in tenants:
            raise SetupError("The admin key is also an API key.", "Take it out of the key file.")
        self._tenants = tenants | ({options.admin_key: ADMIN} if options.admin_key else {})
        return len(tenants)

    def admit(self, http: web.Request, level: str) -> Tenant:
        if level == "anyone":
            return SOLE_TENANT
        tenant = self._identify(http)
        if level == "admin" and tenant is not ADMIN:
            cure = "Send it." if self._options.admin_key else "Start the server with --admin-key."
            raise RequestError(f"This route needs the admin key. {cure}", status=403 if tenant else 401)
        if tenant:
            return tenant
        if self._needs_key:
            raise RequestError(
                "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key: KEY`.",
                status=401,
            )
        if "Origin" in http.headers and not self.allowed_origin(http) and not _is_own_page(http):
            raise RequestError(
                "A web page from another origin may not use a server that has no keys. "
                "Start it with --api-key, or name the page in --allowed-origins.",
                status=403,
            )
        return SOLE_TENANT

    def allowed_origin(self, http: web.Request) -> str | None:
        origin, allowed = http.headers.get("Origin"), self._options.allowed_origins
        return origin if origin and origin.isascii() and (origin in allowed or "*" in allowed) else None

    def _identify(self, http: web.Request) -> Tenant | None:
        if not self._tenants:
            return None
        scheme, _, token = http.headers.get("Authorization", "").partition(" ")
        keys = (http.headers.get("x-api-key"), token.strip() if scheme.lower() == "bearer" else None)
        found = None
        # Digests have one length, and every one is compared, so the time says nothing about any key.
        for digest in map(key_digest, filter(None, keys)):
            for known, tenant in self._tenants.items():
                if hmac.compare_digest(digest, known):
                    found = tenant
        return found


def _is_own_page(http: web.Request) -> bool:
    """A name does not count, since whoever owns one can point it at this machine."""
    if http.headers["Origin"] != f"{http.scheme}://{http.host}":
        return False
    try:
        return http.url.host == "localhost" or bool(ipaddress.ip_address(http.url.host or ""))
    except ValueError:
        return False
