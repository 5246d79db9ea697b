"""One HTTP request, from the name lookup to the last byte of the body."""
