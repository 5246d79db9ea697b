"""Find the files of a list, wherever they are, and give their bytes or their text."""
