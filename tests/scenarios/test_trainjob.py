import pytest

from changeover import Refused, Restart, Resume, Suspend, names
from changeover.kinds import is_suspended, pods
from changeover.objects import query, uid
from changeover.records import SuspendRecord
from tests.harness import eventually


async def images(env):
    return {container["image"] for pod in await env.all("Pod") for container in pods.containers(pod["spec"])}


def placement(manager, **pod_spec):
    job = {"name": "node", "template": {"spec": {"template": {"spec": pod_spec}}}}
    return {"manager": manager, "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [job]}}}}


@pytest.mark.parametrize("queue", [None, "team"])
@pytest.mark.parametrize("edit", ["image", "env"])
@pytest.mark.sampled("env-None", "image-team")
async def test_after_its_runtime_is_edited_a_trainjob_keeps_its_own_images(env, edit, queue):
    if queue:
        await env.add_queue(gpus=2)
    target = await env.add_kind("trainjob", queue=queue)
    env_edit = {"env": [{"name": "SAVE_SECONDS", "value": "0.3"}]}
    await env.edit_runtime(**({"image": env.other_image} if edit == "image" else env_edit))

    for _ in range(2):
        assert (await env.do(Suspend, target)).stopped.grace in (30, None)
        assert await env.none("Pod")
        result = await env.do(Resume, target)
        assert await images(env) == {env.samples.image}

    said = (
        f"running {env.samples.image}, the runtime now says {env.other_image}"
        if edit == "image"
        else "env SAVE_SECONDS"
    )
    assert all(said in line for line in result.started.drift) and len(result.started.drift) == 2
    assert (await env.all("TrainingRuntime"))[0]["metadata"]["generation"] == 2


async def test_placement_changed_while_suspended_takes_effect_under_drift(env):
    target = await env.add_kind("trainjob")
    await env.edit_runtime(image=env.other_image)
    await env.do(Suspend, target)
    toleration = {"key": "spot", "operator": "Exists"}
    patches = [
        placement("example.com/first", nodeSelector={"kubernetes.io/os": "plan9"}),
        placement("example.com/second", nodeSelector={"kubernetes.io/os": "linux"}, tolerations=[toleration]),
    ]
    existing = (await env.get(target))["spec"].get("runtimePatches", [])
    await eventually(lambda: env.patch(target, {"spec": {"runtimePatches": existing + patches}}))

    result = await env.do(Resume, target)

    for pod in await env.all("Pod"):
        assert pod["spec"]["nodeSelector"] == {"kubernetes.io/os": "linux"}
        assert toleration in pod["spec"]["tolerations"]
    assert await images(env) == {env.samples.image}
    assert any("selectors conflict on kubernetes.io/os" in note for note in result.notes)


async def test_adopting_the_runtime_is_the_only_way_to_new_images(env):
    target = await env.add_kind("trainjob")
    await env.edit_runtime(image=env.other_image)
    with pytest.raises(Refused, match="suspend it first"):
        await env.do(Resume, target, adopt_runtime=True)
    await env.do(Suspend, target)
    for obj in (*await env.all("ConfigMap"), *await env.all("JobSet")):
        if obj["metadata"].get("ownerReferences"):
            await env.kube.delete(query(obj), uid(obj))
    await env.until(target, lambda s: s.one("JobSet") and uid(s.one("JobSet")) != uid(obj))

    with pytest.raises(Refused, match=r"replaced since the suspend.*--adopt-runtime"):
        await env.do(Resume, target)
    assert is_suspended(await env.get(target))
    await env.edit_runtime(image=env.samples.image)
    adopted = await env.cli("resume", target, "--adopt-runtime")

    assert adopted.status == 0, adopted.err
    assert adopted.err.index("the runtime now says") < adopted.err.index("✓")
    assert await images(env) == {env.samples.image}
    await env.edit_runtime(image=env.other_image)
    await env.do(Restart, target, adopt_runtime=True)
    assert await images(env) == {env.other_image}


async def test_a_checkpoint_timeout_beyond_the_pods_grace_is_refused(env):
    target = await env.add_kind("trainjob")
    with pytest.raises(Refused, match="have 30 s to save"):
        await env.do(Suspend, target, checkpoint_timeout=60)
    assert (await env.do(Suspend, target, checkpoint_timeout=20)).stopped.grace == 30


async def test_nothing_revives_a_finished_job(env):
    runtime = env.samples.runtime()
    await env.kube.create(runtime)
    await env.edit_runtime(command=["true"])
    target = await env.add(env.samples.trainjob(), wait=False)
    jobset = (await env.until(target, lambda s: s.one("JobSet"))).one("JobSet")
    if not env.real:
        await env.patch(jobset, {"status": {"conditions": [{"type": "Completed", "status": "True"}]}}, status=True)
    await env.until(target, lambda s: "Completed" in str(s.one("JobSet").get("status", {}).get("conditions")))
    for options in ({}, {"adopt_runtime": True}):
        with pytest.raises(Refused, match="nothing revives a finished job"):
            await env.do(Resume, target, **options)


@pytest.mark.local_only
async def test_doctor_finds_drift_and_a_jobset_that_disagrees_and_its_command_mends_it(env):
    target = await env.add_kind("trainjob")
    assert (await env.cli("doctor")).status == 0
    await env.edit_runtime(image=env.other_image)
    assert "it has drifted" in (await env.cli("doctor")).out
    await env.patch(target, {"spec": {"suspend": True}})

    (finding,) = (await env.cli("doctor", "-o", "json")).json["findings"]

    assert "its JobSet still runs" in finding["problem"]
    assert (await env.cli(*finding["mend"].split()[1:])).status == 0
    assert await env.none("Pod")


async def test_resume_says_so_if_a_tag_now_pulls_other_bytes(env):
    target = await env.add_kind("trainjob")
    await env.do(Suspend, target)
    mark = SuspendRecord.on(await env.get(target))
    assert list(mark.digests) == [env.samples.image]
    mark.digests[env.samples.image] = "sha256:before"
    await env.patch(target, {"metadata": {"annotations": {names.SUSPENDED: mark.text()}}})

    (note,) = (await env.do(Resume, target)).notes

    assert f"{env.samples.image} now pulls other bytes" in note and note.endswith("where it was sha256:before")
