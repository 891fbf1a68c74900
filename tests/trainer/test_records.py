"""The small JSON files in an output folder."""

import pytest

from qnd.process.errors import UserError
from qnd.storage.records import RecordFile


@pytest.mark.parametrize(
    ("number", "record", "text"),
    [(1, {"seed": 3}, '{"format": 1, "seed": 3}'), (None, {"format": 9}, '{"format": 9}')],
)
def test_a_record_is_stored_with_its_format_if_it_has_one(number, record, text, tmp_path):
    file = RecordFile("job.json", number)
    assert file.read(str(tmp_path)) is None

    file.write(str(tmp_path), record)

    assert (tmp_path / "job.json").read_text() == text
    assert file.read(str(tmp_path)) == record


def test_a_later_releases_record_is_refused(tmp_path):
    RecordFile("job.json", 2).write(str(tmp_path), {"seed": 3})

    with pytest.raises(UserError, match=r"job\.json was written by a newer qnd"):
        RecordFile("job.json", 1).read(str(tmp_path))
