"""A RayCluster with enableK8sTokenAuth takes Kubernetes' tokens. Here a real API server issues and reviews them."""

import pytest

from changeover.kube import kubeconfig
from changeover.kube.client import Call, Kube, Reply
from changeover.ray import dashboard
from changeover.ray.dashboard import Ray

pytestmark = pytest.mark.local_only


class Reviewing(Kube):
    """The worker's client, with a head pod that notes whose token each request carries."""

    async def read(self, call):
        if "/proxy/" not in call.path:
            return await super().read(call)
        if call.path.endswith("/authentication_mode"):
            return Reply(200, b'{"authentication_mode": "token"}')
        self.tokens.append(call.headers["X-Ray-Authorization"].removeprefix("Bearer "))
        return Reply(200, b"[]")


async def test_the_head_is_sent_a_fresh_token_of_its_own_account_and_never_the_workers(env, monkeypatch):
    await env.kube.write(Call("POST", f"/api/v1/namespaces/{env.ns}/serviceaccounts", {"metadata": {"name": "ray"}}))
    container = {"name": "ray", "image": "ray", "env": [{"name": "RAY_ENABLE_K8S_TOKEN_AUTH", "value": "true"}]}
    spec = {"serviceAccountName": "ray", "containers": [container]}
    head = await env.kube.create({"kind": "Pod", "metadata": {"name": "head", "namespace": env.ns}, "spec": spec})

    async with Reviewing(kubeconfig.require(files=str(env.folder / "worker"))) as kube:
        kube.tokens = []
        cluster = await Ray.connect(kube, head)
        await cluster.jobs()
        await cluster.jobs()
        monkeypatch.setattr(dashboard, "RENEW_TOKEN_SECONDS", 0)
        await cluster.jobs()

    assert kube.tokens[0] == kube.tokens[1] != kube.tokens[2]
    for token in kube.tokens:
        review = Call("POST", "/apis/authentication.k8s.io/v1/tokenreviews", {"spec": {"token": token}})
        user = (await env.kube.read(review)).json()["status"]["user"]
        assert user["username"] == f"system:serviceaccount:{env.ns}:ray"
        assert user["extra"]["authentication.kubernetes.io/pod-name"] == ["head"]
