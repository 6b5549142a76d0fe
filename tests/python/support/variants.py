"""Cases that CI has no time for, and that `./dev soak` runs."""

import random

import pytest


def leaving_to_soak(cases, *slow):
    assert set(slow) <= set(cases)
    return [pytest.param(one, marks=pytest.mark.variant) if one in slow else one for one in cases]


def sampling(cases, count, *always):
    """CI runs the same few each time."""
    chosen = {*random.Random(0).sample(sorted(cases), count), *always}
    return leaving_to_soak(sorted(cases), *set(cases) - chosen)
