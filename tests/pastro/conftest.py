import pytest
from pastro.closed_form_campaigns import edges

from flowpop.data.triggers import Triggers
from flowpop.pastro import Campaign


@pytest.fixture(scope="session")
def search():
    return edges()


@pytest.fixture(scope="session")
def campaign(search):
    return Campaign.of(*map(Triggers, search.triggers()))


@pytest.fixture(scope="session")
def small_tables(search):
    return search.triggers(size=0.03)
