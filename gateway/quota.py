"""Bounds the work that is open at once, in all and for each tenant."""

from collections import Counter

from greenroom.spec.errors import RequestError
from greenroom.spec.keys import Tenant


class Quota:
    def __init__(self, limit: int, what: str) -> None:
        self._limit = limit
        self._what = what
        self._total = 0
        self._held: Counter[str] = Counter()

    def check(self, tenant: Tenant, amount: int) -> None:
        """A request that is alone always fits, since trying it again would never help."""
        held, share = self._held[tenant.name], int(tenant.share * self._limit)
        if self._total and self._total + amount > self._limit:
            problem = f"The server has {self._total} {self._what}, and takes {self._limit}."
        elif held and held + amount > share:
            problem = f"This tenant has {held} {self._what}, and its share is {share}."
        else:
            return
        raise RequestError(f"{problem} Try again shortly.", status=429)

    def add(self, tenant: Tenant, amount: int) -> None:
        self._total += amount
        self._held[tenant.name] += amount
