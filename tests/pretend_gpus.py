"""Stands in for GPU drivers. Run as a script, it prints what a node would take from its job."""

import itertools
import json
import os
from unittest import mock

from node import drivers, host

NVIDIA, AMD, OTHER = "NVIDIA CUDA", "AMD Accelerated Parallel Processing", "rusticl"


def _listed(platform, count, environment):
    """NVIDIA's and AMD's drivers apply their variables in turn, each renumbering what is left.

    A list ends at its first invalid entry, so an empty one leaves no GPU. For GPU_DEVICE_ORDINAL,
    see `Flag::init` in ROCm's rocclr/utils/flags.cpp, and `Device::init` in rocdevice.cpp.
    """
    numbers = list(range(count))
    variables = {
        NVIDIA: ["CUDA_VISIBLE_DEVICES"],
        AMD: ["ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"],
    }
    for name in variables.get(platform, []):
        if name in environment:
            places = {str(place): number for place, number in enumerate(numbers)}
            words = [word.removeprefix("GPU-") for word in environment[name].split(",")]
            numbers = [places[word] for word in itertools.takewhile(places.__contains__, words)]
    return numbers


def served(counts, wanted=None):
    """The devices that a node serves, on a host with a CPU and so many GPUs of each platform."""

    def probe(environments):
        settings = environments[0] if environments else {}
        devices = [("cpu", "CPU driver", "cpu")] + [
            (f"{platform.split()[0]} {number}", platform, "gpu")
            for platform, count in counts.items()
            for number in _listed(platform, count, {**os.environ, **settings})
        ]
        traits = [{"model": m, "platform": p, "type": t, "driver": "1"} for m, p, t in devices]
        return [([drivers.Found(settings, 0, i, each) for i, each in enumerate(traits)], None)]

    with mock.patch.object(drivers, "_probe", probe):
        return [device.traits["model"] for device in drivers.find_devices(1, wanted)[0]]


if __name__ == "__main__":
    gpus = [served({platform: 4})[1:] for platform in (NVIDIA, AMD, OTHER)]
    numbers = [[int(model[-1]) for model in models] for models in gpus]
    taken = {"cores": drivers.usable_cores(), "MiB": host.default_memory() >> 20, "gpus": numbers}
    print(json.dumps(taken) + "\n", end="")
