"""Which of the two targets runs a platform, and beside which others."""

import pytest

SLOW = {"armhf", "pocl6", "pocl7"}


def case(platform, *values, group=None):
    """Parameters for a test on a platform. Tests of one `group` run in turn, in one process."""
    marks = [pytest.mark.xdist_group(group or platform), *[pytest.mark.slow] * (platform in SLOW)]
    return pytest.param(platform, *values, marks=marks)
