import os

import pytest

from flowpop.errors import InputError
from flowpop.samplers.multinest import MultiNest


@pytest.fixture(scope="session")
def multinest_library():
    try:
        MultiNest().require()
    except InputError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))


@pytest.fixture
def sampler(request):
    """The parametrised settings, once their library is known to be there."""
    if isinstance(request.param, MultiNest):
        request.getfixturevalue("multinest_library")
    return request.param
