"""job.json: what a folder was made from, and which runs may write to it."""
