"""Real Argo CD and Flux, with self-healing on. See --git-host."""

import re

import pytest

from changeover import Refused, Resume, Suspend, names
from changeover.kinds import is_suspended, rayservice
from changeover.objects import ref
from tests.gitops import ArgoCd, FluxHelmRelease, FluxKustomization, Repository
from tests.harness import eventually
from tests.scenarios.test_guard import guarded, rejection, shut_out

pytestmark = [pytest.mark.gitops, pytest.mark.timeout(1200)]

TOOLS = [ArgoCd, FluxKustomization, FluxHelmRelease]
ADVICE = [*((tool, "leave suspend out") for tool in TOOLS), *((tool, "ignore the fields") for tool in TOOLS[:2])]


@pytest.fixture
async def git(request, env):
    async with Repository(env.folder / "git").served(env.servers.options.git_host) as repository:
        tool = request.param(env, repository)
        yield tool
        await tool.remove()


@pytest.mark.parametrize("git", TOOLS, indirect=True)
async def test_a_guarded_change_from_git_then_a_rejected_one_and_its_revert_lose_no_request(env, git):
    def service(version):
        return guarded(env.samples.rayservice(workers=0, VERSION=version), probe="/")

    await env.running(target := ref(await git.push(service("v1"))))
    async with env.load(target) as answers:
        changed = await git.push(service("v2"))
        assert (await env.history(target))[0].outcome == "done"
        await env.assert_one_cluster(target, changed["spec"], good := rayservice.active(await env.get(target)))

        await git.push(service("broken"))
        assert "returned 500" in await eventually(lambda: rejection(env))
        await env.history(target, 2)
        await git.heals(target)
        await shut_out(env, target, rayservice.pending(await env.get(target)))

        await git.push(service("v2"))
        await env.until(target, lambda s: len(s.parts) == 1 and not rayservice.pending(s.target))

    assert set(answers) == {"v1", "v2"}
    await env.assert_one_cluster(target, changed["spec"], good)


@pytest.mark.parametrize(("git", "advice"), ADVICE, indirect=["git"])
async def test_a_suspend_outlasts_self_healing_and_a_later_change_from_git(env, git, advice):
    job = env.samples.rayjob(workers=0)
    if advice == "leave suspend out":
        job["spec"]["shutdownAfterJobFinishes"] = True
        await env.running(target := ref(await git.push(job)))
    else:
        job["spec"] |= {"suspend": False, "shutdownAfterJobFinishes": False}
        await env.running(target := ref(await git.push(job)))
        await git.heals(target)  # KubeRay has erased the two values, and this puts them back
        with pytest.raises(Refused, match=f"{git.manager} owns .*/spec/suspend"):
            await env.do(Suspend, target)
        await git.add_documented_rule()
        job["metadata"]["annotations"] = {names.GIT_IGNORES: "true"}
        await git.push(job)

    result = await env.do(Suspend, target)
    assert result.outcome == "done"
    assert any("says `suspend: false`" in note for note in result.notes) == (advice == "leave suspend out")
    await git.heals(target)
    job["spec"]["entrypoint"] += " --from-git"
    applied = await git.push(job)
    await git.heals(target)

    assert applied["spec"]["entrypoint"] == job["spec"]["entrypoint"]
    assert is_suspended(await env.get(target)) and await env.none("Pod")
    step = re.search(r"saved step (\d+)", await env.kept_log(target))[1]
    await env.do(Resume, target)
    await env.running(target)
    assert await env.driver_says(target, "starting at step") == step
