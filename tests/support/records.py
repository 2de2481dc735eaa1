"""Calling a server that has keys and keeps records."""

import json

from support.server import PATIENCE_S, Server, wait_until

ADMIN, OWN, OTHER = "boss", "own-key", "other-key"


class KeyedServer(Server):
    """It has the tenants "own" and "other", and is called with the first one's key."""

    def __init__(self, folder, model, *flags, env=None):
        keys = folder / "keys.toml"
        keys.write_text(f'version = 1\n[tenants.own]\nkeys = "{OWN}"\n[tenants.other]\nkeys = "{OTHER}"\n')
        keys.chmod(0o600)
        access = ("--api-key-file", keys, "--admin-key", ADMIN, "--served-model-name", "tiny")
        super().__init__(model, *access, "--threads", 1, "--kv-read-timeout", PATIENCE_S, *flags, env=env)

    def open(self, path, body=None, headers=None):
        return super().open(path, body, {"Authorization": f"Bearer {OWN}"} | (headers or {}))

    def call(self, key, path, body=None):
        with self.open(path, body, {"Authorization": f"Bearer {key}"}) as response:
            return response.status, json.load(response)

    def record(self, id, key=OWN):
        """It is made a moment after the answer ends."""

        def found():
            status, record = self.call(key, f"/records/{id}")
            return status == 200 and record

        return wait_until(found)

    def find_record(self, preview):
        def listed():
            found = self.post("/records/search", {})[1].get("records", ())
            return next((each for each in found if each["preview"] == preview), None)

        return self.record(wait_until(listed)["id"])
