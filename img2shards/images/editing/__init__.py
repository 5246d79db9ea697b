"""Change decoded pixels: their size, their colours, and the boxes to blur."""
