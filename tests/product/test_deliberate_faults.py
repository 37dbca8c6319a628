"""tests/mutate.py takes minutes and is run by hand. This keeps it in step with the source."""

import ast

import pytest
from mutate import FAULTS, ROOT, with_fault


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.description)
def test_a_fault_still_fits_the_source_and_its_test_exists(fault):
    ast.parse(with_fault(fault))
    file, name = fault.test.split("[")[0].split("::")
    assert f"\ndef {name}(" in (ROOT / file).read_text()
