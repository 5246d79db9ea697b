"""What counts as junk. docs/curating.md gives the same rules, for users to adapt with --where."""

JUNK_RULES = {
    "tiny": "least(original_width, original_height) < 64",
    "blank": "entropy < 0.5",
    "flat": "sharpness < 4 OR (entropy < 3 AND sharpness < 40)",
}
"""By name, an SQL condition that holds for junk."""
