"""Progress and summaries on the terminal, for the command line and the Python functions alike."""
