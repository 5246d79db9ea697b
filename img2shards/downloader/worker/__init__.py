"""What runs in the worker processes of a download."""
