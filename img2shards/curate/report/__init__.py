"""One HTML page about a folder: gather the findings, draw them, and save the page."""
