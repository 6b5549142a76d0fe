"""Cases that CI has no time for, and that `./dev soak` runs."""

import pytest


def leaving_to_soak(cases, *slow):
    assert set(slow) <= set(cases)
    return [pytest.param(one, marks=pytest.mark.variant) if one in slow else one for one in cases]
