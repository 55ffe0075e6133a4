"""Nodes on the executors of a real Spark application, and the pipeline's stages."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from services import ROOT, wait_until
from sklearn.datasets import dump_svmlight_file, load_digits
from test_dask import A, hosted_nodes

from master import Cluster, nn

pytestmark = [
    pytest.mark.systems,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

X, Y = load_digits(return_X_y=True)
X = (X / 16).astype("f")


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    sql = pytest.importorskip("pyspark.sql")
    if not shutil.which("java"):
        pytest.skip("Spark needs Java")
    settings = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable, "PYTHONPATH": ROOT}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, os.fspath(value))
        builder = sql.SparkSession.builder.master("local-cluster[2,1,1024]")
        builder.config("spark.ui.enabled", False).config("spark.driver.host", "127.0.0.1")
        with builder.config("spark.sql.shuffle.partitions", 2).getOrCreate() as session:
            yield session


@pytest.fixture(scope="module")
def digits(spark, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("digits") / "digits.libsvm")
    dump_svmlight_file(X, Y, path, zero_based=False)
    return spark.read.format("libsvm").option("numFeatures", 64).load(path).cache()


def test_each_executor_gets_a_node_and_keeps_its_slot(spark):
    with Cluster.from_spark(spark, min_nodes=2, timeout=120, split="always") as cluster:
        np.testing.assert_array_equal(cluster.matmul(A, A), A @ A)
        assert len(cluster.last_run.work) == len(hosted_nodes()) == 2
        assert spark.range(10).count() == 10
        (victim := hosted_nodes()[0]).kill()
        wait_until(lambda: victim not in hosted_nodes() and len(hosted_nodes()) == 2)
        wait_until(lambda: len(cluster.nodes) == 2)
    wait_until(lambda: not hosted_nodes(), 2)


def test_a_pipeline_on_a_libsvm_frame_is_fitted_saved_and_loaded(digits, tmp_path):
    from pyspark.ml import Pipeline, PipelineModel
    from pyspark.ml.evaluation import MulticlassClassificationEvaluator

    from master.nn.spark import MLPClassifier, StackedAutoencoder

    shared = {"max_iter": 60, "random_state": 0, "solver": "lbfgs"}
    stages = [
        StackedAutoencoder(hidden_layer_sizes=[24], outputCol="codes", **shared),
        MLPClassifier(hidden_layer_sizes=[16], featuresCol="codes", **shared),
    ]
    Pipeline(stages=stages).fit(digits).save(str(tmp_path / "model"))
    wait_until(lambda: not hosted_nodes(), 2)
    result = PipelineModel.load(str(tmp_path / "model")).transform(digits)
    assert MulticlassClassificationEvaluator(metricName="accuracy").evaluate(result) > 0.9


def test_pipelines_that_the_first_release_saved_still_load(spark):
    from pyspark.ml import Pipeline, PipelineModel
    from pyspark.ml.linalg import DenseVector

    folder = ROOT / "tests/pickles/4ff5479.spark"
    saved = json.loads((folder / "results.json").read_text())
    rows = [(DenseVector(x), float(n % 3)) for n, x in enumerate(saved["features"])]
    frame = spark.createDataFrame(rows, ["features", "label"])
    refitted = Pipeline.load(str(folder / "unfitted")).fit(frame)
    for model in PipelineModel.load(str(folder / "fitted")), refitted:
        found = [row.probability for row in model.transform(frame).collect()]
        np.testing.assert_allclose(found, saved["probability"], atol=1e-4)


def test_a_stage_gives_what_its_estimator_does(digits):
    from master.nn.spark import MLPClassifier

    frame = digits.selectExpr("features", "if(label > 4, 'high', 'low') as label")
    with Cluster.local() as cluster:
        stage = MLPClassifier(cluster, max_iter=3, random_state=0)
        rows = stage.fit(frame, {stage.hidden_layer_sizes: (5, 4)}).transform(frame).collect()
        twin = nn.MLPClassifier((5, 4), max_iter=3, random_state=0, cluster=cluster)
        twin.fit(X, np.where(Y > 4, "high", "low"))
        np.testing.assert_allclose(
            [row.probability for row in rows], twin.predict_proba(X), atol=1e-4
        )
        assert np.mean([row.prediction for row in rows] == twin.predict(X)) > 0.995
        with pytest.raises(TypeError, match="label must hold vectors, not string"):
            stage.setParams(featuresCol="label").fit(frame)
    with pytest.raises(TypeError, match="no parameter 'maxIter'"):
        MLPClassifier(maxIter=3)
    with pytest.raises(TypeError, match="takes a SparkSession"):
        Cluster.from_spark("local")
