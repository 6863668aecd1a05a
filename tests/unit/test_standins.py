from changeover.local.standins.node import Kubelet
from changeover.local.standins.world import World
from changeover.objects import query


def test_a_pod_that_outlives_a_thousand_others_keeps_its_address_to_itself():
    world, kubelet = World(kube=None), Kubelet()
    old, *others = ({"kind": "Pod", "metadata": {"name": f"pod-{n}", "namespace": "a"}} for n in range(1001))
    world.objects[query(old)] = old

    address = kubelet._take_address(world, old)

    assert address not in {kubelet._take_address(world, pod) for pod in others}
