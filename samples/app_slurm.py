"""Multiplies two matrices on nodes that run as Slurm jobs. Start it where sbatch works."""

from options import positive, run_main

# isort: split
import argparse
import re

from dask_jobqueue import SLURMCluster
from jobs import common_settings, dask_key, job_parser, multiply, rehearse


def word(text: str) -> str:
    """After a space or a quote, sbatch would read the rest as another option."""
    if not re.fullmatch(r"[\w.,:+*&|()\[\]][\w.,:+*&|()\[\]-]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a Slurm name or constraint")
    return text


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("--partition", type=word, help="default: the site's")
    parser.add_argument("--constraint", type=word, help="features of the hosts, as in 'a100|h100'")
    parser.add_argument("--minutes", type=positive, default=10, help="default: %(default)s")
    options = parser.parse_args()

    directives = [f"--gres=gpu:{options.gpus}"] if options.gpus else []
    if options.constraint:
        directives.append(f"--constraint={options.constraint}")
    with (
        dask_key() as key,
        SLURMCluster(
            queue=options.partition,
            walltime=str(options.minutes),
            job_extra_directives=directives,
            **common_settings(options, key),
        ) as queue,
    ):
        rehearse(queue, "sbatch", "--test-only")
        multiply(queue, options)


if __name__ == "__main__":
    run_main(main)
