"""Runs exported manifests as local processes: each pod's own arguments, variables, files and probes.

A pod's address is one of loopback's, its mounts are folders, and a Service's name stands for its pod's.
"""

import contextlib
import itertools
import os
import random
import re
import urllib.error
import urllib.request
from pathlib import Path

import yaml

from support.server import Server, wait_until

_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def expand(word, variables):
    """As Kubernetes does."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), word)


class Pod(Server):
    def __init__(self, name, address, container, words, env):
        super().__init__(None, env=env, wait=False)
        self.name, self.address, self._container, self._arguments = name, address, container, words
        self._ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        self.url = f"http://{address}:{self._ports.get('http')}"
        self._key = env.get("GREENROOM_API_KEY")

    def open(self, path, body=None, headers=None):
        return super().open(
            path, body, {"Authorization": f"Bearer {self._key}"} if headers is None else headers
        )

    def passes(self, kind):
        assert self.process.poll() is None, self.log()
        probe = self._container[f"{kind}Probe"]["httpGet"]
        with contextlib.suppress(ConnectionError, urllib.error.URLError):
            return (
                _HTTP.open(f"http://{self.address}:{self._ports[probe['port']]}{probe['path']}").status == 200
            )
        return False

    def wait_for(self, kind):
        wait_until(lambda: self.passes(kind))


class Kubelet(contextlib.ExitStack):
    def __init__(self, text, folder, secret, claims):
        super().__init__()
        self.objects = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text)}
        self._folder, self._secret, self._claims = folder, secret, claims
        self._subnet = "127.{}.{}".format(*random.SystemRandom().sample(range(1, 255), 2))
        self._numbers = itertools.count(1)
        self._first_addresses = {name: self._address() for name in self.names("Deployment")}
        self._services = {}
        for name in self.names("Service"):
            service = self.objects["Service", name]
            for owner, address in self._first_addresses.items():
                labels = self.objects["Deployment", owner]["spec"]["template"]["metadata"]["labels"]
                if name.endswith("-link") and service["spec"]["selector"].items() <= labels.items():
                    self._services[f"{name}.{service['metadata']['namespace']}.svc"] = address

    def names(self, kind):
        return [name for its_kind, name in self.objects if its_kind == kind]

    def start(self, deployment):
        spec = self.objects["Deployment", deployment]["spec"]["template"]["spec"]
        [container] = spec["containers"]
        is_served = self._first_addresses[deployment] in self._services.values()
        address = self._first_addresses[deployment] if is_served else self._address()
        name = f"{deployment}-7d4b9c8f6d-{next(self._numbers):05x}"
        fields = {"status.podIP": address, "metadata.name": name}
        volumes = {volume["name"]: self._mount(volume, name) for volume in spec["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        names = self._services | mounts | {"0.0.0.0": address}
        pattern = re.compile(rf"(?:^|(?<==))({'|'.join(map(re.escape, names))})(?=$|[/:])")

        def local(word):
            return pattern.sub(lambda match: str(names[match[1]]), word)

        variables = {}
        for variable in container["env"]:
            match variable:
                case {"value": value}:
                    variables[variable["name"]] = local(value)
                case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                    variables[variable["name"]] = fields[path]
                case {"valueFrom": {"secretKeyRef": {"key": key, "optional": optional}}}:
                    if key in self._secret or not optional:
                        variables[variable["name"]] = self._secret[key]
        words = [local(expand(word, variables)) for word in container["args"]]
        return self.enter_context(Pod(name, address, container, words, variables))

    def _address(self):
        return f"{self._subnet}.{next(self._numbers)}"

    def _mount(self, volume, pod):
        match volume:
            case {"persistentVolumeClaim": {"claimName": claim}}:
                return self._claims[claim]
            case {"configMap": {"name": name}}:
                files = self.objects["ConfigMap", name]["data"]
            case {"secret": {"items": items}}:
                files = {item["path"]: self._secret[item["key"]] for item in items}
            case _:
                files = {}
        folder = Path(self._folder, pod, volume["name"])
        folder.mkdir(parents=True)
        for name, text in files.items():
            (folder / name).write_text(text)
        return os.fspath(folder)
