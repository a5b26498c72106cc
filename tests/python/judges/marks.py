"""Marks for the values of a parametrised test."""

import pytest


def slow(*values):
    """`make test` leaves these to `make test-peers`. A tuple is one test's arguments."""
    each = (value if isinstance(value, tuple) else (value,) for value in values)
    return [pytest.param(*arguments, marks=pytest.mark.slow) for arguments in each]
