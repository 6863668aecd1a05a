import base64
import json

import aiohttp
import pytest

from changeover import Failed, Resume, Rollout, Suspend
from changeover.embedded import programs
from tests.harness import BIN, eventually
from tests.scenarios.test_rollout import version

PLANTED = {place: f"planted-in-{place}-4711" for place in ("env", "header", "body", "log", "command", "manifest")}


@pytest.mark.own_worker
async def test_a_planted_secret_is_in_no_history_event_metric_lease_or_log(env):
    env.kill_worker()
    (port,), log = programs.free_ports(1), env.folder / "worker.log"
    variables = env.variables | {"KUBECONFIG": str(env.folder / "worker")}
    async with programs.running(
        [str(BIN / "changeover"), "worker", "-n", env.ns, f"--listen=127.0.0.1:{port}"], log, variables
    ):
        service = await env.add(env.samples.rayservice(workers=0, PASSWORD=PLANTED["env"]))
        job = await env.add(env.samples.rayjob(workers=0, PASSWORD=PLANTED["env"]))
        tokens = [
            base64.b64decode(s["data"]["auth_token"]).decode()
            for s in await env.all("Secret")
            if "auth_token" in s["data"]
        ]
        probe = {
            "probe": "/",
            "probe_header": [f"X-Key: {PLANTED['header']}"],
            "probe_body": PLANTED["body"],
            "probe_method": "post",
        }
        bad_app = json.dumps({"applications": [{"name": "echo", "import_path": f"{PLANTED['env']}:app"}]})

        await env.do(Rollout, service, patch=version(PLANTED["manifest"]), **probe)
        with pytest.raises(Failed, match=r"DEPLOY_FAILED.*\*\*\*"):  # its error quotes the secret
            await env.do(Rollout, service, patch=json.dumps({"spec": {"serveConfigV2": bad_app}}))
        with pytest.raises(Failed):
            await env.do(Suspend, job, checkpoint_command=f"echo {PLANTED['log']}; exit 1")
        assert PLANTED["log"] in (await env.cli("logs", job)).out
        await env.do(Suspend, job, checkpoint_command=f"echo {PLANTED['command']}; exit 0")
        await env.do(Resume, job)

        async with aiohttp.ClientSession() as http:
            metrics = await (await http.get(f"http://127.0.0.1:{port}/metrics")).text()
            assert [(await http.get(f"http://127.0.0.1:{port}/{path}")).status for path in ("healthz", "readyz")] == [
                200,
                200,
            ]

    async def histories():
        runs = [run async for run in env.client.temporal.list_workflows(f"TaskQueue = '{env.ns}'")]
        handles = [env.client.temporal.get_workflow_handle(run.id) for run in runs if len(runs) == 5]
        return [
            event.SerializeToString().decode("latin-1") for h in handles for event in (await h.fetch_history()).events
        ]

    events = [event for event in await env.all("Event") if event["source"].get("component") == "changeover"]
    places = {
        "history": "".join(await eventually(histories)),
        "events": json.dumps(events),
        "leases": json.dumps(await env.all("Lease")),
        "metrics": metrics,
        "log": log.read_text(),
    }
    assert all("rollout" in text.lower() for text in places.values())
    assert bool(tokens) == env.samples.token_auth
    assert [
        (place, secret) for place, text in places.items() for secret in (*PLANTED.values(), *tokens) if secret in text
    ] == []
    assert 'changeover_operations_total{kind="rayservice",operation="rollout",outcome="failed"} 1.0' in metrics
    lines = [json.loads(line) for line in places["log"].splitlines()]
    assert sum("workflow_id" in line for line in lines) >= 5
    assert {event["reason"] for event in events} == {
        "RolloutDone",
        "RolloutFailed",
        "SuspendFailed",
        "SuspendDone",
        "ResumeDone",
    }
