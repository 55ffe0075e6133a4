"""Trains a classifier with one hidden layer by L-BFGS: 784-32-10, on data like MNIST."""

from options import add_cluster_options, connect, positive, run_main

# isort: split
import argparse
import time
import warnings
from pathlib import Path

from labelled import Samples, add_training_options, load, report
from rescaling import Scaling, are_pixels, as_features, as_pixels
from sklearn.exceptions import ConvergenceWarning

from master import ClusterError
from master.nn import MLPClassifier, StackedAutoencoder

SCALINGS = {"pixels": as_pixels, "features": as_features}


def resume(classifier: MLPClassifier, train: Samples, kinds: list[str], path: Path) -> Scaling:
    """Goes on with whichever scaling the checkpoint's run had, and returns that.

    The file holds only a hash of the scaled samples, so each is tried. A refusal changes nothing.
    """
    refusals = []
    for kind in kinds:
        scaling = SCALINGS[kind](train.x)
        try:
            classifier.fit(scaling.apply(train.x), train.y, checkpoint=path)
        except ValueError as error:
            if isinstance(error, ClusterError):  # it was accepted, and then diverged
                raise
            refusals.append(str(error))
        else:
            if refusals:
                print(f"{path} was begun with --scale {kind}, and keeps to that")
            return scaling
    raise ValueError(min(refusals, key=len))  # the wrong scaling adds a difference of its own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_training_options(parser)
    parser.add_argument(
        "--hidden", nargs="+", type=positive, default=[32], metavar="UNITS", help="default: 32"
    )
    parser.add_argument("--iterations", type=positive, default=100, help="default: %(default)s")
    parser.add_argument("--pretrain", action="store_true", help="start from an autoencoder")
    parser.add_argument(
        "--scale",
        choices=SCALINGS,
        help="all features by one number, or each by its own; default: as the data suggest",
    )
    add_cluster_options(parser)
    options = parser.parse_args()

    warnings.simplefilter("ignore", ConvergenceWarning)  # stopping at --iterations is the plan
    train, test = load(options)
    kinds = ["pixels", "features"] if are_pixels(train.x, train.shape) else ["features", "pixels"]
    if options.scale:
        kinds = [options.scale]
    with connect(options, split="auto") as cluster:
        settings = {
            "hidden_layer_sizes": tuple(options.hidden),
            "activation": "logistic",
            "solver": "lbfgs",
            "max_iter": options.iterations,
            "random_state": 0,
            "cluster": cluster,
        }
        began, classifier = time.perf_counter(), MLPClassifier(**settings, verbose=True)
        if options.checkpoint and options.checkpoint.exists():
            scaling = resume(classifier, train, kinds, options.checkpoint)
        else:
            scaling, autoencoder = SCALINGS[kinds[0]](train.x), None
            x = scaling.apply(train.x)
            if options.pretrain:
                autoencoder = StackedAutoencoder(**settings).fit(x)
                print(f"Pre-trained in {time.perf_counter() - began:.1f} s")
            classifier.fit(x, train.y, start=autoencoder, checkpoint=options.checkpoint)
        seconds = time.perf_counter() - began
        report(classifier, seconds, test._replace(x=scaling.apply(test.x)), scaling, options.onnx)


if __name__ == "__main__":
    run_main(main)
