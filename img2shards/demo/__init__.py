"""The demo: a real download from a site on loopback."""
