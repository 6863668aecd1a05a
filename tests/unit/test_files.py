import json

import pytest
import yaml

from changeover import Refused, manifests
from changeover.kube import kubeconfig
from changeover.local.samples import Samples
from changeover.redaction import redact

SERVICE = {"apiVersion": "ray.io/v1"} | Samples().rayservice(GREETING="grüß dich 🙂")
CLEAN = yaml.safe_dump(SERVICE, allow_unicode=True)
EXPORTED = SERVICE | {"metadata": SERVICE["metadata"] | {"uid": "1", "resourceVersion": "2"}, "status": {"a": 1}}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        f"---\n# nothing\n---\nkind: ConfigMap\n---\n{CLEAN}---\n".encode(),
        json.dumps(SERVICE, indent="\t", ensure_ascii=False).encode("utf-8-sig"),
        json.dumps(SERVICE).encode(),
        yaml.safe_dump(EXPORTED).encode(),
        yaml.safe_dump({"kind": "List", "items": [EXPORTED]}).encode(),
    ],
    ids=["clean", "BOM", "UTF-16", "CRLF", "documents", "JSON with tabs", "escaped JSON", "kubectl get", "list"],
)
def test_a_manifest_reads_the_same_however_it_was_saved(content):
    assert manifests.rayservice(content, "echo", "default")["spec"] == SERVICE["spec"]


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("", "holds nothing"),
        ("items: 3", "holds nothing"),
        (CLEAN.replace("name: echo", "name: Echo"), "holds 'RayService/Echo'"),
        (f"{CLEAN}---\n{CLEAN}", "holds 'RayService/echo'; 'RayService/echo'"),
        (CLEAN.replace("namespace: default", "namespace: prod"), "in namespace prod, not default"),
        (f"{CLEAN}spec: {{}}\n", "repeats the key 'spec'"),
        ("password: s3cret: x", "not valid YAML or JSON at line 1"),
        ("[" * 5000, "nests more than"),
        ("a: &a [*a]", "aliases are expanded"),
        (b"a: \xff", "UTF-8"),
        ("a: !!python/name:os.system", "not valid YAML"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_ambiguous_or_hostile_manifest_is_refused_without_being_quoted(content, why):
    with pytest.raises(Refused, match=why) as raised:
        manifests.rayservice(content, "echo", "default")
    assert "s3cret" not in str(raised.value)


def test_scalars_mean_what_they_mean_to_kubectl():
    (read,) = manifests.documents("[1e-3, 2.0, y, 12:30, 2027-01-02, 0o17, 010, 0x10, '1', ~, {1: a}]", "")
    assert json.dumps(read) == '[0.001, 2, true, "12:30", "2027-01-02", 15, 8, 16, "1", null, {"1": "a"}]'


@pytest.mark.parametrize("text", ['{"metadata": {}}', "[]", "7", '[{"op": "remove", "path": "/metadata/finalizers"}]'])
def test_a_patch_may_change_only_the_spec(text):
    with pytest.raises(Refused, match="only the spec"):
        manifests.patch(text)


def test_redaction_reaches_into_embedded_yaml():
    spec = {
        "serveConfigV2": "applications: [{runtime_env: {env_vars: {KEY: hunter22}}}]",
        "env": [{"value": "swordfish"}],
    }
    assert redact("hunter22 and swordfish failed", spec) == "*** and *** failed"


def test_of_several_kubeconfigs_the_first_wins(tmp_path):
    for name in "ab":
        config = {
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "namespace": f"team-{name}"}}],
            "clusters": [{"name": name, "cluster": {"server": f"https://{name}"}}],
        }
        (tmp_path / name).write_bytes(yaml.safe_dump(config).replace("\n", "\r\n").encode("utf-8-sig"))
    files = f"{tmp_path}/absent:{tmp_path}/a:{tmp_path}/b"
    first, second = kubeconfig.find(files=files), kubeconfig.find("b", files)
    assert (first.server, first.namespace, second.server) == ("https://a", "team-a", "https://b")
    assert first.fingerprint != second.fingerprint
