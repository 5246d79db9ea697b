"""Decide which row to request when, and whose fault a failure is.

Nothing here does I/O or reads a clock: events and the time go in, and decisions come out. The event loop and the
simulator in the tests are two drivers of this code.
"""
