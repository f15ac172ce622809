"""Writing a command's output files."""

import pytest

from widthwise.cli.output import write_table


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(ValueError, match="shorter"):
        write_table(tmp_path / "out.csv", [("a", [1, 2]), ("b", [1])])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
