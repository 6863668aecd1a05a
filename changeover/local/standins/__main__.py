import asyncio
import logging
import sys
from pathlib import Path

from changeover.kube import kubeconfig
from changeover.kube.client import Kube
from changeover.local.standins import kuberay, node, rayservice, training
from changeover.local.standins.ray import Network
from changeover.local.standins.world import World


async def main(folder: Path) -> None:
    async with Kube(kubeconfig.require(files=str(folder / "kubeconfig"))) as kube:
        world = World(kube)
        await world.install()
        await node.register(world)
        network, kubelet = Network(world), node.Kubelet()
        async with await network.listen(folder / "pods.sock", kubelet):
            await world.run(
                {
                    "Pod": [kubelet.reconcile],
                    "RayCluster": [training.kueue, kuberay.raycluster],
                    "RayJob": [training.kueue, kuberay.RayJobs(network).reconcile],
                    "RayService": [rayservice.RayServices(network).reconcile],
                    "JobSet": [training.kueue, training.jobset],
                    "TrainJob": [training.kueue, training.trainer, training.trainjob_status],
                }
            )


logging.basicConfig()
asyncio.run(main(Path(sys.argv[1])))
