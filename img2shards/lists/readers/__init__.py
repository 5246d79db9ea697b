"""One reader for each format of list. Each gives a `ListReader`: column names, and cells in batches."""
