"""The private parts of PySpark that we need, for want of public ones. tests/slow/test_spark.py checks each."""

from typing import Any

from pyspark import SparkContext
from pyspark.sql import utils


def uses_spark_connect() -> bool:
    return bool(utils.is_remote())


def active_context() -> Any:
    """The public `getOrCreate` does not say whether it made the context, and so whether it is ours to stop."""
    return SparkContext._active_spark_context


def start_jvm(settings: Any) -> None:
    """The first half of making a context: the part that a signal must not cut short."""
    SparkContext._ensure_initialized(conf=settings)
