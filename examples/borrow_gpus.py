"""A team's own workflow, on its own worker, that calls Changeover's as children.

usage: python examples/borrow_gpus.py KIND/NAME NAMESPACE
"""

import asyncio
import sys
import uuid

from temporalio import workflow
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from changeover import ChangeoverPlugin, Resume, Suspend, run_child


@workflow.defn
class BorrowGpus:
    @workflow.run
    async def run(self, target: str, namespace: str) -> str:
        suspended = await run_child(Suspend(target=target, namespace=namespace))
        try:
            await workflow.sleep(1)  # your urgent work goes here
        finally:
            await run_child(Resume(target=target, namespace=namespace))
        return f"borrowed {suspended.stopped.gpus if suspended.stopped else 0} GPUs from {target}"


async def main(target: str, namespace: str) -> None:
    client = await Client.connect(**ClientConfig.load_client_connect_config())
    plugin = ChangeoverPlugin(namespaces=[namespace])
    async with Worker(client, task_queue="my-team", workflows=[BorrowGpus], plugins=[plugin]):
        name = f"borrow-{uuid.uuid4()}"
        print(await client.execute_workflow(BorrowGpus.run, args=[target, namespace], id=name, task_queue="my-team"))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
