"""Each module here is an output format of the same name, and holds it as `FORMAT`."""
