import json

import PIL
import pytest

from tests.inline import Inline
from tests.running import picture, write_list

URL = "http://127.0.0.1:1/a.jpg"


@pytest.mark.parametrize("changed", ["Pillow", "libjpeg", "none", "unrecorded"])
def test_a_resume_under_other_image_libraries_says_so(tmp_path, changed):
    flags = {"url_list": write_list(tmp_path / "list.tsv", [URL]), "output_folder": tmp_path / "out"}
    Inline({URL: picture(0)}).download(**flags)
    job = json.loads((path := tmp_path / "out/_img2shards/job.json").read_text())
    now = dict(job["libraries"])
    assert now["Pillow"] == PIL.__version__
    assert now["libjpeg"][-1].isdigit()
    if changed == "unrecorded":
        del job["libraries"]
    elif changed in now:
        job["libraries"][changed] = "1.0"
    path.write_text(json.dumps(job))
    engine, notices = Inline({}), []
    engine.notice = notices.append
    assert engine.download(**flags).saved == 1
    expected = [f"This job began with {changed} 1.0 and now has {now.get(changed)}; pixels may differ slightly."]
    assert [text for text in notices if "began with" in text] == expected * (changed in now)
