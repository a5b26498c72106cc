"""The real software that owns each format, set up to judge what Reloom reads and writes.

Nothing in this package imports Reloom.
"""
