"""Calling a server that has keys and keeps records."""

import json

from support.server import Server, wait_until

ADMIN, OWN, OTHER = "boss", "own-key", "other-key"


class KeyedServer(Server):
    """It has the tenants "own" and "other", and is called with the first one's key."""

    def __init__(self, folder, model, *flags):
        keys = folder / "keys.toml"
        keys.write_text(f'version = 1\n[tenants.own]\nkeys = "{OWN}"\n[tenants.other]\nkeys = "{OTHER}"\n')
        keys.chmod(0o600)
        access = ("--api-key-file", keys, "--admin-key", ADMIN, "--served-model-name", "tiny")
        super().__init__(model, *access, "--threads", 1, *flags)

    def open(self, path, body=None, headers=None):
        return super().open(path, body, {"Authorization": f"Bearer {OWN}"} | (headers or {}))

    def call(self, key, path, body=None):
        with self.open(path, body, {"Authorization": f"Bearer {key}"}) as response:
            return response.status, json.load(response)

    def record(self, id, key=OWN):
        """It is made a moment after the answer ends."""
        wait_until(lambda: self.call(key, f"/records/{id}")[0] == 200)
        return self.call(key, f"/records/{id}")[1]

    def find_record(self, preview):
        def listed():
            found = self.post("/records/search", {})[1].get("records", ())
            return next((each for each in found if each["preview"] == preview), None)

        return self.record(wait_until(listed)["id"])
