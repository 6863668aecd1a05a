from changeover import Suspend
from changeover.kinds import jobset


async def test_a_pod_that_was_never_scheduled_holds_and_frees_no_gpu(env):
    made = env.samples.jobset(pods=1)
    pod = jobset.templates(made["spec"])["node"]["spec"]
    pod["containers"][0]["resources"] = {"limits": {"nvidia.com/gpu": 9}}
    pod["schedulingGates"] = [{"name": "example.com/never"}]
    target = await env.add(made, wait=False)
    await env.until(target, lambda s: s.pods)

    assert (await env.cli("status", target, "-o", "json")).json["gpus"] == 0
    assert "and 0 GPUs freed" in (await env.cli("suspend", target, "--dry-run")).out
    assert (await env.do(Suspend, target)).summary == "1 pod gone, 0 GPUs freed"
