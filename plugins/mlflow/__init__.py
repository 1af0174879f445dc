"""`mlflow`: params, metrics and artifacts into an MLflow run, from a helper process."""

from ._plugin import MLflow

__all__ = ["MLflow"]
