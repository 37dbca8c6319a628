import pandas as pd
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


@pytest.fixture(scope="session")
def shared_tables(shared):
    """The shared foreground, background and candidates, the last with their `truth`."""
    names = "foreground", "background", "candidates", "truth"
    *tables, candidates, truth = (pd.read_csv(shared / f"data/triggers/{n}.csv") for n in names)
    return *tables, candidates.assign(truth=truth["p_astro"])


@pytest.fixture(scope="session")
def mock_tables(search):
    """The same for `search`, given the columns and cut that the defects expect."""
    candidates, truth = search.candidates(1500)
    return tuple(
        table.assign(statistic=table["statistic"] + 24).rename(columns={"mass_1": "chirp_mass"})
        for table in (*search.triggers(), candidates.assign(truth=truth))
    )
