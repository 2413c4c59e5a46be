"""Reads a folder of Parquet files with Spark's defaults, and prints the rows."""

import json
import os
import sys

from pyspark.sql import SparkSession

os.environ["SPARK_LOCAL_IP"] = os.environ["SPARK_LOCAL_HOSTNAME"] = "127.0.0.1"
spark = (
    SparkSession.builder.master("local[1]")
    .config("spark.ui.enabled", "false")
    .config("spark.driver.bindAddress", "127.0.0.1")
    .config("spark.driver.host", "127.0.0.1")
    .getOrCreate()
)
found = {
    folder: [
        row.asDict(recursive=True) for row in spark.read.parquet(folder).orderBy("eps_id", "t").collect()
    ]
    for folder in sys.argv[1:]
}
print(json.dumps(found, default=list))
spark.stop()
