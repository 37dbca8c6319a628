import h5py
import numpy as np
import pandas as pd
import pytest

from flowpop.data.triggers import Triggers, read_triggers, write_triggers
from flowpop.errors import InputError
from flowpop.pastro import Campaign
from flowpop.population.reference import Reference

BBH = Reference.from_spec({"draw": "o3_bbh", "rate": 220})
IMBH = Reference.from_spec({"draw": "o3_imbh", "rate": 50})


def of(foreground, background, **options):
    sets = Triggers(foreground, source="fg.csv"), Triggers(background, source="bg.csv")
    return Campaign.of(*sets, **options)


def test_hdf5_keeps_columns_and_reference(small_tables, tmp_path):
    table = small_tables[0].assign(name="é")
    write_triggers(tmp_path / "f.h5", Triggers(table, BBH.to_json()))
    triggers = read_triggers(tmp_path / "f.h5")
    pd.testing.assert_frame_equal(triggers.table, table)
    assert Reference.from_json(triggers.reference).matches(BBH)


def test_damaged_hdf5_is_named(small_tables, tmp_path):
    path = tmp_path / "f.h5"
    write_triggers(path, Triggers(small_tables[0]))
    with h5py.File(path, "a") as file:
        file["short"] = [1.0]
    with pytest.raises(InputError, match=r"f\.h5 needs .* short \(1,\)"):
        read_triggers(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"f\.h5 is not HDF5, or is damaged"):
        read_triggers(path)


def test_foreground_sets_and_their_references_add(small_tables):
    foreground, background = small_tables
    parts = [Triggers(foreground[:400], BBH.to_json()), Triggers(foreground[400:], IMBH.to_json())]
    campaign = Campaign.of(parts, Triggers(background))
    assert campaign.fingerprint() == of(foreground, background).fingerprint()
    assert campaign.reference.matches(BBH + IMBH)
    with pytest.raises(InputError, match="no reference population"):
        Campaign.of([parts[0], Triggers(foreground[400:])], Triggers(background))
    with pytest.raises(InputError, match="same triggers"):
        Campaign.of([parts[0], parts[0]], Triggers(background))


def test_bookkeeping_is_never_a_template(small_tables):
    foreground, background = (
        table.assign(
            gps=1.2e9,
            ifar_yr=table["statistic"] ** 2,
            t_peak=1.2e9 + np.arange(len(table)) / 3,
            trigger=np.arange(len(table)),
            note="text",
        )
        for table in small_tables
    )
    assert of(foreground.assign(inclination=0.5), background).coverage.columns == (
        "mass_1",
        "mass_2",
    )
    assert of(foreground, background, templates=["mass_2"]).coverage.columns == ("mass_2",)
    with pytest.raises(InputError, match="'loudness' follows the statistic"):
        of(*(table.assign(loudness=table["statistic"] ** 0.5) for table in small_tables))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.assign(weight=-t["weight"]), "'weight' holds .* at least 0"),
        (lambda t: t.assign(weight=0), "no trigger with a positive weight"),
        (lambda t: t.assign(statistic=t["statistic"].mask(t.index == 7)), "7: column 'statistic'"),
        (lambda t: t.assign(mass_1=t["mass_1"].mask(t.index == 7)), "7: column 'mass_1'"),
        (lambda t: t.rename(columns={"statistic": "statistc"}), "'statistc'"),
        (lambda t: t.rename(columns={"mass_1": "mass1"}), "'mass_?1'.* meant"),
        (lambda t: t[["statistic", "weight"]], "share no template column"),
        (lambda t: t[:50], "at least 100"),
    ],
)
def test_bad_triggers_name_file_and_cause(small_tables, spoil, message):
    with pytest.raises(InputError, match=message) as caught:
        of(small_tables[0], spoil(small_tables[1]))
    assert ".csv" in str(caught.value)


def test_swapped_files_are_refused(small_tables):
    with pytest.raises(InputError, match="swapped"):
        of(*small_tables[::-1])
