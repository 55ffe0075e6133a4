"""Runs the benchmarks, and prints their tables in Markdown. docs/benchmarks.md describes each."""

import argparse
import importlib
import time
import unittest

# Imported on use, since each contender's process imports this file, and must start cold.
BENCHMARKS = {
    "resident": "matmul.resident",
    "local": "matmul.local",
    "dask": "matmul.against_dask",
    "tuning": "matmul.first_use",
    "layers": "conv.resident",
    "conv": "conv.in_and_out",
    "resnet": "models.resnet",
    "mobilenet": "models.mobilenet",
    "vit": "models.vit",
    "minilm": "models.minilm",
    "resnet-split": "resnet.on_two_services",
    "perceptron": "training.perceptron",
    "perceptron-float64": "training.perceptron_in_float64",
    "convnet": "training.convnet",
    "convnet-variants": "training.convnet_variants",
    "dqn": "training.atari",
    "latency": "latency.tiny_launch",
    "steps": "loops.stencil_steps",
    "scalars": "loops.new_scalars",
    "chains": "loops.chains",
    "transfer": "transfer.bulk",
    "stencil": "stencil.against_pyopencl",
    "solver": "arithmetic.solver",
    "evaluate": "arithmetic.formula",
    "traffic": "splitting.traffic",
    "traffic-csr": "traffic.sparse_product",
    "traffic-image": "traffic.image_filter",
    "traffic-cg": "traffic.conjugate_gradients",
    "tightness": "inference.tightness",
    "analysis": "inference.first_analysis",
    "plan-cg": "first_plans.conjugate_gradients",
    "plan-photons": "first_plans.photons",
    "plan-sasmodels": "first_plans.cylinders",
    "plan-gputools": "first_plans.non_local_means",
    "plan-ffmpeg": "first_plans.ffmpeg_filters",
    "memory": "memory.footprints",
    "launches": "leaks.many_launches",
    "planning": "planning.many_nodes",
    "run-start": "overheads.start_up",
    "run-local": "overheads.on_a_local_node",
    "run-latency": "overheads.tiny_launch",
    "run-transfer": "overheads.large_buffer",
    "simulated-stencil": "simulated.stencil",
    "simulated-matmul": "simulated.matmul",
    "simulated-resnet": "simulated.resnet",
    "lab-simulated": "simulated.against_the_lab",
    "lab-matmul": "scaling.matmul",
    "lab-mandelbrot": "scaling.mandelbrot",
    "lab-resnet": "scaling.resnet",
    "lab-pooled": "scaling_pooled.vit",
    "lab-unequal": "scaling.unequal",
    "lab-solver": "arithmetic.solver_in_the_lab",
    "lab-run-c": "scaling_unchanged.c_sample",
    "lab-run-pyopencl": "scaling_unchanged.pyopencl_sample",
    "lab-run-cg": "scaling_unchanged.conjugate_gradients",
    "lab-run-photons": "scaling_unchanged.photons",
    "lab-run-sasmodels": "scaling_unchanged.cylinders",
    "lab-run-gputools": "scaling_unchanged.non_local_means",
    "lab-training": "scaling_training.on_more_nodes",
    "lab-growth": "growth.more_nodes",
    "lab-recovery": "survival.recovery",
    "lab-leaks": "leaks.long_use",
    "lab-faults": "faults.seeded_runs",
}


def run(name: str) -> None:
    from comparison import NOTES
    from measure import IS_TINY, machine, print_text

    module, function = BENCHMARKS[name].split(".")
    started = time.monotonic()
    print_text(f"<!-- {name} -->")
    NOTES.clear()
    try:
        getattr(importlib.import_module(module), function)()
    except unittest.SkipTest as reason:
        print_text(f"It is skipped: {reason}")
        return
    how = "A trial at tiny sizes" if IS_TINY else "Measured"
    print_text(" ".join([f"{how} on {machine()}.", *NOTES]))
    print_text(f"<!-- {name} took {time.monotonic() - started:.0f} s -->")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)} (default: all)")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()}")
    from measure import private_settings

    with private_settings():
        for name in names:
            run(name)
