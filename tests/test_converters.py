"""A team's own data converter and payload codec, on the client and the worker."""

import dataclasses
import zlib

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import (
    DefaultFailureConverterWithEncodedAttributes,
    PayloadCodec,
    WithSerializationContext,
)

from changeover import Changeover, Failed, Refused, Rollout, Suspend
from changeover.api import schedules
from changeover.api.client import Handle
from changeover.api.results import Result
from changeover.kube import kubeconfig
from changeover.worker import process
from changeover.worker.plugin import ChangeoverPlugin
from tests.harness import eventually

pytestmark = pytest.mark.local_only


class Codec(PayloadCodec, WithSerializationContext):
    """Like one that derives its key from the context, it decodes only in the context in which it encoded."""

    def __init__(self, context=None):
        self.key = f"{type(context).__name__} {getattr(context, 'workflow_id', '')}".encode()

    def with_context(self, context):
        return Codec(context)

    async def encode(self, payloads):
        metadata = {"encoding": b"binary/zlib", "key": self.key}
        return [Payload(metadata=metadata, data=zlib.compress(p.SerializeToString())) for p in payloads]

    async def decode(self, payloads):
        assert all(p.metadata["key"] == self.key for p in payloads)
        return [Payload.FromString(zlib.decompress(p.data)) for p in payloads]


@pytest.fixture
async def encoded(env):
    env.kill_worker()
    converter = dataclasses.replace(
        pydantic_data_converter,
        payload_codec=Codec(),
        failure_converter_class=DefaultFailureConverterWithEncodedAttributes,
    )
    temporal = await Client.connect(env.servers.temporal, data_converter=converter)
    plugin = ChangeoverPlugin(namespaces=[env.ns], cluster=kubeconfig.require(files=str(env.folder / "worker")))
    async with process.make_worker(temporal, env.ns, plugin):
        yield Changeover(temporal, task_queue=env.ns, cluster=env.client.cluster)


async def test_a_rollout_is_followed_promoted_and_aborted(env, encoded):
    target = await env.add_kind("rayservice")
    request = Rollout(target=target, namespace=env.ns, image=env.other_image, pause=True, bake=600)
    handle = await encoded.start(request)

    await env.reached(handle, "Wait for `changeover promote`")

    async def says_paused():
        return (await handle.waiting_for()).startswith("paused")

    await eventually(says_paused)
    with pytest.raises(Refused, match="data converter"):
        await env.client.abort(target, env.ns)
    await encoded.promote(target, env.ns)
    await env.reached(handle, "Open the gate")
    await encoded.abort(target, env.ns)

    events = (await handle.workflow.fetch_history()).events
    assert any(event.HasField("workflow_execution_cancel_requested_event_attributes") for event in events)
    await handle.workflow.terminate()  # going back takes long, and reads no payload that the rest has not


async def test_a_refusal_is_read_with_the_codec_and_explained_without(env, encoded):
    handle = await encoded.start(Suspend(target="rayjob/absent", namespace=env.ns))
    with pytest.raises(Refused, match="no such object") as refusal:
        await handle.result()
    assert refusal.value.result.outcome == "refused"

    plain = env.client.temporal
    with pytest.raises(Failed, match="data converter"):
        await Handle(plain, plain.get_workflow_handle(handle.id), Result, None).result()


async def test_schedules_are_listed_with_the_codec_and_without(env, encoded):
    schedule = schedules.Schedule(name=env.ns, suspend="0 20 1 1 *", resume="0 7 1 1 *")

    async def crons(client):
        found = [entry.cron for entry in await schedules.listed(client.temporal) if entry.name == env.ns]
        return found if len(found) == 2 else None

    async def created():
        try:
            await schedules.create(encoded.temporal, env.ns, schedule, {"all": True, "namespace": env.ns})
        except Refused:  # until the worker polls
            return False
        return True

    await eventually(created)
    try:
        assert await eventually(lambda: crons(encoded)) == ["0 20 1 1 * (UTC)", "0 7 1 1 * (UTC)"]
        assert await crons(env.client) == ["(encoded)"] * 2
    finally:
        await schedules.change(encoded.temporal, env.ns, "delete")
    assert not await crons(encoded)
