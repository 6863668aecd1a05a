"""Kubeconfigs and an exec plugin, for the tests of who we act as."""

import json
import sys

import yaml

EXEC_VERSION = "client.authentication.k8s.io/v1"
PLUGIN = f"""#!{sys.executable}
import json, os
info = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
assert "WANTS_CLUSTER" not in os.environ or info["spec"]["cluster"]["certificate-authority-data"]
print(json.dumps(info | {{"status": {{"token": os.environ["TOKEN"]}}}}))
"""


class Files:
    """Writes kubeconfigs for the local stack, which knows an admin and a worker."""

    def __init__(self, env, folder):
        self.folder = folder
        config = json.loads((env.folder / "user").read_text())
        self.cluster = config["clusters"][0]["cluster"]
        self.admin = config["users"][0]["user"]
        self.namespace = env.ns
        self.worker = json.loads((env.folder / "worker").read_text())["users"][0]["user"]

    def config(self, user=None, cluster=None, **top):
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "here",
            "contexts": [{"name": "here", "context": {"cluster": "local", "user": "me", "namespace": self.namespace}}],
            "clusters": [{"name": "local", "cluster": cluster or self.cluster}],
            "users": [{"name": "me", "user": user or self.admin}],
        } | {key.replace("_", "-"): value for key, value in top.items()}

    def raw(self, name, text, encoding="utf-8"):
        (path := self.folder / name).parent.mkdir(exist_ok=True)
        path.write_text(text, encoding)
        path.chmod(0o700)
        return str(path)

    def write(self, user=None, name="config", encoding="utf-8", **changes):
        return self.raw(name, yaml.safe_dump(self.config(user, **changes)), encoding)

    def script(self, body):
        """A user whose plugin is a shell script. It runs in our folder, and `answer TOKEN` prints a credential."""
        script = f'#!/bin/sh\ncd {self.folder}\nanswer() {{ TOKEN="$1" {self.raw("plugin", PLUGIN)}; }}\n{body}\n'
        return {"exec": self.plugin("", self.raw("script", script)) | {"interactiveMode": "IfAvailable"}}

    def plugin(self, token, command=None, **variables):
        listed = [{"name": name, "value": value} for name, value in ({"TOKEN": token} | variables).items()]
        command = command or self.raw("plugin", PLUGIN)
        return {"apiVersion": EXEC_VERSION, "command": command, "env": listed, "interactiveMode": "Never"}
