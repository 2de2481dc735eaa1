"""Sessions' chains, which a pool or a tier keeps from eviction until they expire, within a quota."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from greenroom.kv.keys import BlockKey

MAX_SESSIONS = 1024  # of a tenant. Those that share all their blocks take no quota


@dataclass
class _Tenant:
    # Each one's chain and its end, the least recently kept first.
    sessions: OrderedDict[Hashable, tuple[Sequence[BlockKey], float]] = field(default_factory=OrderedDict)
    keepers: Counter[BlockKey] = field(default_factory=Counter)


class Retention:
    """`retain(kept, released)` hears of each key as it gains its first keeper or loses its last."""

    def __init__(self, quota: int, retain: Callable[[list[BlockKey], list[BlockKey]], None]) -> None:
        self._quota = quota
        self._retain = retain
        self._tenants: dict[str, _Tenant] = {}
        self._next_expiry = math.inf

    def keep(self, tenant: str, session: Hashable, chain: Sequence[BlockKey], until: float) -> None:
        """It replaces the session's earlier chain. Beyond its quota, a tenant loses its oldest sessions."""
        own, chain = self._tenants.setdefault(tenant, _Tenant()), chain[: self._quota]
        kept = [key for key in chain if key not in own.keepers]
        own.keepers.update(chain)
        released = self._drop(own, session) if session in own.sessions else []
        own.sessions[session] = (chain, until)
        while len(own.keepers) > self._quota or len(own.sessions) > MAX_SESSIONS:
            released += self._drop(own, next(iter(own.sessions)))
        self._next_expiry = min(self._next_expiry, until)
        if kept or released:
            self._retain(kept, released)

    def end(self, tenant: str, session: Hashable) -> None:
        if (own := self._tenants.get(tenant)) and session in own.sessions:
            self._retain([], self._drop(own, session))

    def expire(self, now: float) -> None:
        if now < self._next_expiry:
            return
        self._next_expiry, released = math.inf, []
        for own in self._tenants.values():
            for session, (_, until) in list(own.sessions.items()):
                if until <= now:
                    released += self._drop(own, session)
                else:
                    self._next_expiry = min(self._next_expiry, until)
        if released:
            self._retain([], released)

    @staticmethod
    def _drop(own: _Tenant, session: Hashable) -> list[BlockKey]:
        """Children first."""
        released = []
        for key in reversed(own.sessions.pop(session)[0]):
            own.keepers[key] -= 1
            if not own.keepers[key]:
                del own.keepers[key]
                released.append(key)
        return released
