"""LeRobot: frames in Parquet files, with cameras in MP4 files beside them."""
