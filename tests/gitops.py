"""A Git repository that a cluster can fetch, and the tools that apply it: Argo CD, and Flux's two controllers.

Each tool heals drift by itself. Its rule for ignoring fields is read from the manual.
"""

import os
import time
from contextlib import asynccontextmanager

import yaml
from aiohttp import web

from changeover.kube.client import Call
from changeover.objects import label
from tests.harness import eventually, run
from tests.manual import code_blocks


class Repository:
    """A Helm chart. Its one template is a plain manifest, so the other tools can apply that folder as it is."""

    def __init__(self, folder):
        self.folder, self.url = folder, None

    async def git(self, *words, stdin=None):
        inherited = {key: None for key in os.environ if key.startswith("GIT_")}  # GIT_DIR would name another repository
        command = ("git", "-C", self.folder, "-c", "user.name=test", "-c", "user.email=", *words)
        ran = await run(*command, env=inherited, stdin=stdin)
        assert ran.status == 0, ran.err
        return ran.stdout

    async def commit(self, obj):
        (self.folder / "templates" / "object.yaml").write_text(yaml.safe_dump({"apiVersion": "ray.io/v1"} | obj))
        await self.git("add", ".")
        await self.git("commit", "-m", "Change the object")

    async def _advertise(self, _):
        refs = await self.git("upload-pack", "--stateless-rpc", "--advertise-refs", ".")
        body = b"001e# service=git-upload-pack\n0000" + refs
        return web.Response(body=body, content_type="application/x-git-upload-pack-advertisement")

    async def _upload(self, request):
        pack = await self.git("upload-pack", "--stateless-rpc", ".", stdin=await request.read())
        return web.Response(body=pack, content_type="application/x-git-upload-pack-result")

    @asynccontextmanager
    async def served(self, host):
        (self.folder / "templates").mkdir(parents=True)
        (self.folder / "Chart.yaml").write_text("{apiVersion: v2, name: sample, version: 1.0.0}")
        await self.git("init", "--initial-branch=main")
        app = web.Application()
        app.add_routes(
            [web.get("/{name}/info/refs", self._advertise), web.post("/{name}/git-upload-pack", self._upload)]
        )
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, host, 0).start()
        self.url = f"http://{host}:{runner.addresses[0][1]}/sample.git"
        try:
            yield self
        finally:
            await runner.cleanup()


class Tool:
    manager: str
    kind: str
    api_version: str

    def __init__(self, env, repository):
        self.env, self.repository, self.namespace = env, repository, env.ns
        self.made = []

    async def _create(self, api_version, plural, kind, spec):
        path = f"/apis/{api_version}/namespaces/{self.namespace}/{plural}"
        body = {"apiVersion": api_version, "kind": kind, "metadata": {"name": self.env.ns}, "spec": spec}
        await self.env.kube.write(Call("POST", path, body))
        self.made.append(f"{path}/{self.env.ns}")

    async def push(self, obj):
        """Returns once the tool has applied the commit, which it marks with a label."""
        mark = str(time.time_ns())
        obj["metadata"]["labels"]["commit"] = mark
        await self.repository.commit(obj)
        await (self.notify() if self.made else self.install())

        async def applied():
            return [each for each in await self.env.all(obj["kind"]) if label(each, "commit") == mark]

        return (await eventually(applied))[0]

    async def heals(self, target):
        """Returns once it has put back a label that someone changed, and so has compared the object with Git."""
        mark = (await self.env.get(target))["metadata"]["labels"]["commit"]
        await self.env.patch(target, {"metadata": {"labels": {"commit": "drifted"}}})
        await self.env.until(target, lambda s: s.target["metadata"]["labels"]["commit"] == mark)

    async def add_documented_rule(self):
        shown = [yaml.safe_load(block.text) for block in code_blocks("docs/gitops.md") if block.language == "yaml"]
        (rule,) = (obj for obj in shown if obj.get("kind") == self.kind)
        await self.env.patch_path(self.made[-1], {"spec": rule["spec"]})

    async def remove(self):
        for path in reversed(self.made):
            await self.env.kube.write(Call("DELETE", path))


class ArgoCd(Tool):
    manager, kind, api_version = "argocd-controller", "Application", "argoproj.io/v1alpha1"

    def __init__(self, env, repository):
        super().__init__(env, repository)
        self.namespace = "argocd"

    async def install(self):
        spec = {
            "project": "default",
            "source": {"repoURL": self.repository.url, "targetRevision": "main", "path": "templates"},
            "destination": {"server": "https://kubernetes.default.svc", "namespace": self.env.ns},
            "syncPolicy": {"automated": {"selfHeal": True, "prune": True}},
        }
        await self._create(self.api_version, "applications", self.kind, spec)

    async def notify(self):
        """As a Git host's webhook does."""
        await self.env.patch_path(
            self.made[-1], {"metadata": {"annotations": {"argocd.argoproj.io/refresh": "normal"}}}
        )


class Flux(Tool):
    async def add_source(self):
        spec = {"url": self.repository.url, "ref": {"branch": "main"}, "interval": "1h"}
        await self._create("source.toolkit.fluxcd.io/v1", "gitrepositories", "GitRepository", spec)
        return {"kind": "GitRepository", "name": self.env.ns}

    async def notify(self):
        """As a Git host's webhook does."""
        annotations = {"reconcile.fluxcd.io/requestedAt": str(time.time_ns())}
        await self.env.patch_path(self.made[0], {"metadata": {"annotations": annotations}})


class FluxKustomization(Flux):
    manager, kind, api_version = "kustomize-controller", "Kustomization", "kustomize.toolkit.fluxcd.io/v1"

    async def install(self):
        spec = {"sourceRef": await self.add_source(), "path": "templates", "interval": "5s", "prune": True}
        await self._create(self.api_version, "kustomizations", self.kind, spec)


class FluxHelmRelease(Flux):
    manager, kind, api_version = "helm-controller", "HelmRelease", "helm.toolkit.fluxcd.io/v2"

    async def install(self):
        spec = {
            "chart": {"spec": {"chart": ".", "sourceRef": await self.add_source(), "reconcileStrategy": "Revision"}},
            "interval": "5s",
            "driftDetection": {"mode": "enabled"},
            "install": {"disableWait": True},
            "upgrade": {"disableWait": True},
        }
        await self._create(self.api_version, "helmreleases", self.kind, spec)
