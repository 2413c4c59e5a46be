"""Plain step tables: one row a step, in CSV, TSV, JSON Lines or Parquet."""
