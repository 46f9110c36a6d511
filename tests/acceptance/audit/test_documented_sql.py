import re
from pathlib import Path

from sqlalchemy import text

from tests.support.auditing import Scratch

MANUAL = Path(__file__).parents[3] / "docs" / "audit.md"


def test_the_manuals_queries_find_what_they_say(recorded):
    dispatches, refusals, arguments = re.findall(r"```sql\n(.*?)```", MANUAL.read_text(), re.S)
    with Scratch(recorded.database) as scratch:

        def run(query):
            return [tuple(row) for row in scratch.run(scratch.database.run(text(query)))]

        assert ("default", "pay", 3) in run(dispatches)
        assert run(refusals) == [(recorded["truncated"], "truncated")]
        paid = run(arguments.replace("resp_…", recorded["asked"]))
        assert [row[1:] for row in paid] == [("pay", '{"amount": 5}')]
