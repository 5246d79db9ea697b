"""Files on a disk or in an object store: atomic writes, retries, and one interface over both."""
