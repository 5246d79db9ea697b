"""The longer runs of tests/folder/test_crashes.py."""

import pytest

from tests.folder.test_crashes import FAULTS, fail_each_call


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("operation", "output_format"),
    [
        *(("repair", "webdataset"), ("overwrite", "webdataset"), ("retry", "parquet")),
        *(("retry", "files"), ("repair", "files"), ("overwrite", "files")),
    ],
)
def test_a_rerun_after_any_failed_call_gives_the_reference(tmp_path, monkeypatch, operation, output_format, fault):
    fail_each_call(tmp_path, monkeypatch, operation, output_format, fault)
