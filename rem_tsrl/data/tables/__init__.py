"""CSV, Excel and Parquet files, and DataFrames, as datasets."""
