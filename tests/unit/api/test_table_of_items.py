"""An SDK that gains a type or a field fails these, until the table says what becomes of it."""

import pytest

from orchestrator.api.table import items
from orchestrator.api.table.row import Fate
from tests.support.sdk_items import SECTIONS, kinds_in, tag_field
from tests.support.sdk_types import fields_of, tags


@pytest.mark.parametrize("section", SECTIONS)
def test_every_type_of_the_sdks_is_in_the_table(section):
    known = tags(kinds_in(section), tag_field(section))
    assert len(known) > 1
    assert known - getattr(items, section).keys() == set()


@pytest.mark.parametrize("section", SECTIONS)
def test_every_field_of_a_type_that_we_read_is_in_the_table(section):
    table = getattr(items, section)
    read = {name for name, row in table.items() if row.fate in (Fate.OBEYED, Fate.CONVERTED)}
    kinds = [kind for kind in kinds_in(section) if tags([kind], tag_field(section)) & read]
    known = {name for kind in kinds for name in fields_of(kind)}
    assert len(known) > 1
    assert known - getattr(items, f"{section}_FIELDS").keys() == set()
