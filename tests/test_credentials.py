import json
import sys

import pytest

from changeover import kubeconfig
from changeover.activities.kube import ApiError, Kube
from changeover.activities.login import log_in
from changeover.objects import Query
from tests.harness import eventually

pytestmark = pytest.mark.local_only

PLUGIN = """
import json, sys
status = {"token": open(sys.argv[1]).read()}
print(json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}))
"""


async def test_a_rejected_credential_is_renewed_but_never_for_another_server(env):
    config, token, path = json.loads((env.folder / "worker").read_text()), env.folder / "token", env.folder / "plugin"
    good = config["users"][0]["user"]["token"]
    plugin = {
        "apiVersion": "client.authentication.k8s.io/v1",
        "command": sys.executable,
        "args": ["-c", PLUGIN, str(token)],
    }
    config["users"][0]["user"] = {"exec": plugin}
    path.write_text(json.dumps(config))
    token.write_text("expired")
    async with Kube(kubeconfig.require(files=str(path))) as kube:
        with pytest.raises(ApiError, match="Unauthorized"):
            await kube.list(Query("ConfigMap", env.ns))
        token.write_text(good)
        assert await eventually(lambda: kube.list(Query("ConfigMap", env.ns)))

        config["clusters"][0]["cluster"]["server"] = "https://127.0.0.1:1"
        path.write_text(json.dumps(config))
        assert not await kube._renew(older_than=0)
        assert await kube.list(Query("ConfigMap", env.ns))


@pytest.mark.parametrize(("no_proxy", "used"), [("example.com", "http://127.0.0.1:1"), ("127.0.0.1", None)])
async def test_the_proxy_variables_are_obeyed(servers, monkeypatch, no_proxy, used):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert (await log_in(kubeconfig.require(files=servers.kubeconfig))).proxy == used
