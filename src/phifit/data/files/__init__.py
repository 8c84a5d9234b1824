"""Reading of tables from text, workbook and Parquet files, with automatic detection of their layout."""
