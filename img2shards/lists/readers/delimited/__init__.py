"""Read lists with one row a line: CSV, TSV and bare URLs."""
