"""The scikit-learn estimators that train on a cluster."""
