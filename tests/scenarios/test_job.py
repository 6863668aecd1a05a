"""The batch Job, beyond what every kind must pass."""

import pytest

from changeover import Fleet, Refused, Suspend
from changeover.objects import name, owner_reference


async def test_a_fleet_includes_jobs_only_when_that_kind_is_named(env):
    await env.add_kind("job")
    await env.add_kind("jobset")

    unnamed = await env.client.run(Fleet(operation="suspend", namespace=env.ns, all=True))

    assert [member.target for member in unnamed.members] == ["jobset/batch"]
    assert [name(pod).partition("-")[0] for pod in await env.all("Pod")] == ["solo"]
    named = await env.cli("suspend", "jobs.batch", "--all", "--yes", "-o", "json")
    assert [(member["target"], member["outcome"]) for member in named.json["members"]] == [("job/solo", "done")]
    assert await env.none("Pod")


async def test_a_job_with_any_controller_is_refused(env):
    (parent,) = [found for found in await env.all("ConfigMap") if name(found) == "programs"]
    job = env.samples.job()
    job["metadata"]["ownerReferences"] = [owner_reference(parent) | {"controller": True}]

    with pytest.raises(Refused, match="belongs to configmap/programs"):
        await env.do(Suspend, await env.add(job))
