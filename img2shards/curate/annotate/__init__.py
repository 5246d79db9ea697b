"""Add columns to a finished folder: a step runs over its samples, and the results go into side-cars."""
