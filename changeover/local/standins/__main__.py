import asyncio
import logging
import sys
from pathlib import Path

from changeover.kube import kubeconfig
from changeover.kube.client import Kube
from changeover.local.standins import crds, jobset, jobset_webhook, kuberay, kueue, node, rayservice, scheduler, trainer
from changeover.local.standins.ray import Network
from changeover.local.standins.world import World


async def main(folder: Path) -> None:
    async with Kube(kubeconfig.require(files=str(folder / "kubeconfig"))) as kube:
        await jobset_webhook.install(kube)
        await crds.install(kube)
        await jobset_webhook.wait_until_enforced(kube)
        world = World(kube)
        await node.register(kube, scheduler.DEFAULT_NODE)
        network, kubelet = Network(world), node.Kubelet()
        async with await network.listen(folder / "pods.sock", kubelet):
            await world.run(
                {
                    "Pod": [scheduler.Scheduler().reconcile, kubelet.reconcile],
                    "RayCluster": [kueue.reconcile, kuberay.raycluster],
                    "RayJob": [kueue.reconcile, kuberay.RayJobs(network).reconcile],
                    "RayService": [rayservice.RayServices(network).reconcile],
                    "JobSet": [kueue.reconcile, jobset.reconcile],
                    "TrainJob": [kueue.reconcile, trainer.reconcile, trainer.update_status],
                }
            )


logging.basicConfig()
asyncio.run(main(Path(sys.argv[1])))
