"""The CLI, raw `temporal` input and a team's own worker."""

import json
import sys

import pytest

from changeover import Changeover, Refused, Suspend
from changeover.kinds import is_suspended
from changeover.kube import kubeconfig
from tests.harness import BIN, run

pytestmark = pytest.mark.local_only


async def test_the_cli_has_kubectls_habits(env):
    await env.add_kind("jobset")
    for words in (["JobSets", "batch"], ["jobsets.jobset.x-k8s.io/Batch", "--context", "local", "-n", env.ns]):
        assert (await env.cli("status", *words)).out.startswith("jobset/batch is running")
    assert (await env.cli("-n", "elsewhere", "status", "jobset/batch")).status == 2

    started = await env.cli("suspend", "jobset/batch", "--no-wait", "-o", "JSON")
    await env.client.temporal.get_workflow_handle(started.json["workflow_id"]).result()
    resumed = await env.cli("resume", "jobset", "batch", CHANGEOVER_UI_URL="http://ui")

    assert resumed.status == 0 and "resume jobset/batch done" in resumed.out
    assert "✓ Wait until it runs" in resumed.err and "http://ui/namespaces/default/workflows/" in resumed.err
    refused = await env.cli("suspend", "jobset/absent", "-o", "json")
    assert (refused.status, refused.json["outcome"]) == (2, "refused")


async def test_temporal_runs_the_same_operation(env):
    await env.add_kind("jobset")
    ran = await env.temporal("Suspend", json.dumps({"target": "jobset/batch", "namespace": env.ns}))
    assert ran.json["result"]["stopped"]["pods"] == 2
    assert await env.none("Pod")


BAD_JSON = [
    ("Suspend", ['{"target": "rayjob/a", "namepsace": "x"}'], "unknown field 'namepsace'"),
    ("Suspend", ['{"target": 7}'], "target: Input should be a valid string"),
    ("Suspend", ['"rayjob/a"'], "one JSON object"),
    ("Resume", [], "one JSON object"),
    ("Restart", ["{}", "{}"], "one JSON object"),
    ("Suspend", ['{"target": "rayjob/a", "namespace": "kube-system"}'], "serves only the namespaces"),
    ("Rollout", ['{"target": "rayservice/a", "probe": "/../../../secrets"}'], "probe: must start"),
    ("Fleet", ['{"operation": "suspend"}'], "either a selector"),
    ("Fleet", ['{"operation": "suspend", "all": true, "namespace": "kube-system"}'], "serves only the namespaces"),
    ("Recover", ["{}"], "only workers start this"),
    ("Scheduled", ['{"operation": "suspend", "all": true}'], "only a schedule starts this"),
]


async def test_bad_raw_input_ends_its_workflow_and_names_the_cause(env):
    for workflow, inputs, why in BAD_JSON:
        ran = await env.temporal(workflow, *inputs)
        assert ran.json["status"] == "FAILED" and why in json.dumps(ran.json), (workflow, inputs)


async def test_bad_words_and_files_are_refused_before_anything_is_contacted(env):
    huge, bomb = env.folder / "huge.yaml", env.folder / "bomb.yaml"
    with huge.open("wb") as file:
        file.truncate(100 << 20)
    bomb.write_text("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)))
    for words, why in (
        (["suspend", "pod/a"], "not a kind that Changeover handles"),
        (["suspend", "rayjob/a,b=c"], "not a Kubernetes name"),
        (["suspend", "rayjob/a", "rayjob/b"], "name one object"),
        (["suspend", "rayjob/a", "--checkpoint-timeout", "soon"], "not a duration"),
        (["suspend", "rayjob/a", "-l", "a=b"], "cannot go with a name"),
        (["suspend", "-l", " "], "either a selector"),
        (["suspend", "rayjob/a", "--context", "nowhere"], "no context named 'nowhere'"),
        (["rollout", "rayservice/a", "-f", huge], "larger than 1 MiB"),
        (["rollout", "rayservice/a", "-f", bomb], "aliases are expanded"),
    ):
        ran = await env.cli(*words, TEMPORAL_ADDRESS="127.0.0.1:1")
        assert (ran.status, why in ran.err) == (2, True), ran.err


async def test_a_worker_refuses_a_request_that_was_meant_for_another_cluster(env):
    target = await env.add_kind("jobset")
    elsewhere = kubeconfig.Cluster("", "", "https://other", "", env.ns, "0123456789abcdef")
    with pytest.raises(Refused, match="serves another cluster"):
        await Changeover(env.client.temporal, task_queue=env.ns, cluster=elsewhere).run(Suspend(target=target))
    assert not is_suspended(await env.get(target))


@pytest.mark.xdist_group("my-team")  # the example's task queue
async def test_the_example_calls_our_workflows_as_children_on_a_teams_own_worker(env):
    target = await env.add_kind("jobset")
    env.kill_worker()
    ran = await run(sys.executable, "examples/borrow_gpus.py", target, env.ns, env=env.variables)
    assert ran.status == 0, ran.err
    assert "borrowed 2 GPUs" in ran.out
    assert [entry["operation"] for entry in (await env.cli("history", target, "-o", "json")).json] == [
        "suspend",
        "resume",
    ]


async def test_help_imports_nothing_heavy_and_completion_knows_the_flags():
    imports = (await run(sys.executable, "-X", "importtime", BIN / "changeover", "--help")).err
    assert "click" in imports and not any(
        name in imports for name in ("temporalio", "pydantic", "kubernetes", "aiohttp")
    )
    assert "_CHANGEOVER_COMPLETE" in (await run(BIN / "changeover", "completion", "bash")).out
    typed = {"_CHANGEOVER_COMPLETE": "bash_complete", "COMP_WORDS": "changeover suspend --no-c", "COMP_CWORD": "2"}
    assert "--no-checkpoint" in (await run(BIN / "changeover", env=typed)).out
    typed["_CHANGEOVER_COMPLETE"] = "zsh_complete"
    _, flag, description = (await run(BIN / "changeover", env=typed)).out.splitlines()[:3]
    assert flag == "--no-checkpoint" and "notice and time" in description
