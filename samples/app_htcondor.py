"""Multiplies two matrices on nodes that run as HTCondor jobs. Start it on a submit machine."""

from options import run_main

# isort: split
import argparse
import shlex
import sys

from dask_jobqueue import HTCondorCluster
from jobs import common_settings, dask_key, job_parser, multiply, rehearse


def literal(text: str) -> str:
    """Keeps condor_submit from reading further commands or macros in it."""
    if not text.isprintable() or text.rstrip().endswith("\\"):
        raise argparse.ArgumentTypeError(f"{text!r} is not one whole line of text")
    return text.replace("$", "$(DOLLAR)")


def main() -> None:
    parser = job_parser(__doc__)
    add = parser.add_argument
    add("--requirements", type=literal, help="a ClassAd expression, as in 'Arch == \"X86_64\"'")
    add("--image", type=literal, help="a Docker image whose python3 has clspan[dask]")
    options = parser.parse_args()

    directives = {"requirements": options.requirements, "request_gpus": options.gpus}
    if options.image:
        directives.update(universe="docker", docker_image=options.image, transfer_executable="no")
    else:
        directives["getenv"] = "PATH, PYTHONPATH, CLSPAN_INTERFACES"  # PoCL looks for ld in PATH
    with (
        dask_key() as key,
        HTCondorCluster(
            disk="1GB",
            python="python3" if options.image else shlex.quote(sys.executable),
            job_extra_directives={
                "should_transfer_files": "yes",
                "transfer_input_files": key,
                "transfer_output_files": '""',
                **{name: value for name, value in directives.items() if value},
            },
            **common_settings(options, key),
        ) as queue,
    ):
        rehearse(queue, "condor_submit", "-dry-run", "-", "-")
        multiply(queue, options)


if __name__ == "__main__":
    run_main(main)
