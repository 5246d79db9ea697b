"""The output folder: names, job.json, locks, spools, salvage and commit, on a disk or an object store."""
