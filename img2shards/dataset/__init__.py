"""Read a finished folder, ours or img2dataset's: samples, metadata, SQL, status, verify and index."""
