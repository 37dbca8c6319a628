import pytest

from flowpop.samplers.multinest import MultiNest


@pytest.fixture
def sampler(request):
    """The parametrised settings, once their library is known to be there."""
    if isinstance(request.param, MultiNest):
        request.getfixturevalue("multinest_library")
    return request.param
