"""Decide which samples are copied, with which columns, and to which side of a split. Only the driver does this."""
