import pytest

from changeover.kinds import pods


def container(resources, **fields):
    return {"resources": {"limits": resources}, **fields}


def gpu(amount, **fields):
    return container({"nvidia.com/gpu": str(amount)}, **fields)


def sidecar(amount):
    return gpu(amount, restartPolicy="Always")


@pytest.mark.parametrize(
    ("resource", "counted"),
    [
        ("nvidia.com/gpu", True),
        ("nvidia.com/gpu.shared", True),
        ("nvidia.com/mig-1g.5gb", True),
        ("nvidia.com/mig-1g.5gb.shared", True),
        ("amd.com/gpu", True),
        ("amd.com/cpx_nps4", True),
        ("google.com/tpu", True),
        ("aws.amazon.com/neuron", True),
        ("aws.amazon.com/neuroncore", True),
        ("aws.amazon.com/neurondevice", True),
        ("habana.ai/gaudi", True),
        ("gpu.intel.com/i915", True),
        ("gpu.intel.com/xe", True),
        ("huawei.com/Ascend910", True),
        ("huawei.com/Ascend310P-2c", True),
        ("cpu", False),
        ("vpc.amazonaws.com/efa", False),
        ("nvidia.com/gpumem", False),
        ("gpu.intel.com/millicores", False),
        ("gpu.intel.com/memory.max", False),
        ("gpu.intel.com/i915_monitoring", False),
        ("huawei.com/Ascend910B-memory", False),
    ],
)
def test_devices_count_and_their_memory_does_not(resource, counted):
    assert pods.gpus({"containers": [container({resource: 4})]}) == 4 * counted


@pytest.mark.parametrize(
    ("init", "main", "total"),
    [
        ([], [gpu(1), gpu(2), {}], 3),
        ([], [{"resources": {"requests": {"nvidia.com/gpu": 2}}}], 2),
        ([gpu(4), gpu(2)], [gpu(1)], 4),
        ([gpu(1)], [gpu(2)], 2),
        ([sidecar(1)], [gpu(2)], 3),
        ([sidecar(1), gpu(4)], [gpu(1)], 5),
        ([gpu(4), sidecar(1)], [gpu(1)], 4),
        ([container({"amd.com/gpu": 1})], [gpu(2)], 3),
    ],
)
def test_containers_add_up_as_they_do_for_the_scheduler(init, main, total):
    assert pods.gpus({"initContainers": init, "containers": main}) == total


@pytest.mark.parametrize(
    ("node", "phase", "held"),
    [(None, "Pending", 0), ("a", "Pending", 9), ("a", "Running", 9), ("a", "Succeeded", 0), ("a", "Failed", 0)],
)
def test_a_pod_holds_its_gpus_from_its_scheduling_to_its_end(node, phase, held):
    assert pods.gpus_held([{"spec": {"nodeName": node, "containers": [gpu(9)]}, "status": {"phase": phase}}]) == held
