import pickle

import pyarrow as pa
import pytest

from img2shards import UsageError
from img2shards.dataset.query.condition import Condition
from img2shards.dataset.query.database import connect
from img2shards.dataset.query.samples import matching
from img2shards.dataset.read.reader import open_for_reading
from tests.dataset.building import build

ROWS = pa.table(
    {
        "WIDTH": [900, 10, 900],
        "width": [10, 900, None],
        "score": [float("nan"), 0.5, 0.1],
        "half": pa.array([0.25, 0.5, 1.0]).cast(pa.float16()),
        'odd "name"\n--': ["'; DROP TABLE batch; --", "b", "c"],
        "file": [{"size": 1}, {"size": 2}, None],
        "größe": [1, 2, 3],
    }
)


@pytest.fixture(scope="module")
def database():
    with connect(threads=1) as database:
        yield database


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("width > 100", [1]),
        ("input_WIDTH > 100 -- the list's own", [0, 2]),
        ("score > 0.3", [1]),
        ("score IS NULL", [0]),
        ("half * 2 >= 1", [1, 2]),
        ('"odd ""name""\n--" LIKE \'%DROP%\'', [0]),
        ("file.size = 2", [1]),
        ("größe IN (1, 3)", [0, 2]),
        ("width IN (SELECT unnest([10, 11])) AND year(TIMESTAMPTZ '2020-01-02' + INTERVAL 1 DAY) = 2020", [0]),
        ("true", [0, 1, 2]),
    ],
)
def test_a_condition_picks_the_rows_that_a_reader_of_it_expects(database, text, expected):
    condition = pickle.loads(pickle.dumps(Condition(database, text, ROWS.schema)))
    assert condition.mask(database, ROWS).to_pylist() == [row in expected for row in range(3)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("heigth > 1", r'"heigth" not found.* The columns are: input_WIDTH, width, score'),
        ("width >", "syntax error.* The columns are"),
        ("width", "is not one condition"),
        ("width > 1, score > 1", "a single expression"),
        ("width > 1; SELECT 1", "cannot run"),
        ("width > avg(width)", "cannot run"),
        ("row_number() OVER () < 2", "cannot run"),
        ("width IN (SELECT width FROM samples)", "cannot run"),
        ("RANDOM() < 0.1", "uses random"),
        ("width IN (SELECT * FROM range(1000) USING SAMPLE 5)", "uses a sample"),
        ("ago(INTERVAL 1 DAY) > '2020-01-01'", "would choose other rows"),
        ("year(localtimestamp) > width", "would choose other rows"),
        ("age(TIMESTAMP '2020-01-01') > INTERVAL 1 DAY", "would choose other rows"),
        ("list_any_value([random() for x in [width]]) < 0.1", "uses random"),
        ("width > current_setting('threads')", "would choose other rows"),
        ("hour(localtime) > width", "would choose other rows"),
        ("year(today()) > width", "would choose other rows"),
        ("year(date_trunc('day', current_timestamp)) > width", "would choose other rows"),
        ("current_date > '2020-01-01'", "uses current_date"),
    ],
)
def test_a_condition_that_cannot_work_is_refused_before_any_row_is_read(database, text, message):
    with pytest.raises(UsageError, match=message):
        Condition(database, text, ROWS.schema)


def test_sql_reads_no_file(database, tmp_path):
    (tmp_path / "own.csv").write_text("a\n1\n")
    with pytest.raises(UsageError, match="disabled by configuration"):
        Condition(database, f"width IN (FROM read_csv('{tmp_path}/own.csv'))", ROWS.schema)


def test_matching_gives_a_mask_for_each_shard(tmp_path):
    build(tmp_path, [3, 0, 2])
    masks = matching(open_for_reading(tmp_path, False, None), "key LIKE '%2' AND width = 96")
    assert [mask.to_pylist() for mask in masks] == [[False, True, False], [], [False, True]]
