"""SQL over metadata, with DuckDB. Import this package only where a query is run, since DuckDB is large."""
