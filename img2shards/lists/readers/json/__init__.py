"""Read JSON and JSONL lists."""
