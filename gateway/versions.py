"""Which weights gave which tokens of a request's answers."""

from greenroom.gateway.errors import Json


class Versions:
    def __init__(self) -> None:
        self._spans: list[Json] = []
        self._latest: dict[int, str] = {}  # by answer
        self._seen: set[str] = set()

    def note(self, index: int, first_token: int, version: str) -> Json:
        """An answer's tokens are this version's from here on. Returns the remarks that change."""
        if self._latest.get(index) == version:
            return {}
        self._latest[index] = version
        self._seen.add(version)
        self._spans.append({"index": index, "first_token": first_token, "weight_version": version})
        return {"weight_version": version} | ({"weight_versions": self._spans} if len(self._seen) > 1 else {})
