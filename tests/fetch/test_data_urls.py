import base64
import json
from urllib.parse import quote_from_bytes

import img2shards
from tests.fetch.driver import BODY, fetch, reasons
from tests.running import fingerprints, members, metadata, picture

TEXT = base64.b64encode(BODY).decode()


def test_a_data_url_is_read_in_all_its_forms():
    urls = [f"data:image/png;base64,{text}" for text in (TEXT, TEXT.rstrip("="), quote_from_bytes(TEXT.encode()))]
    urls += [f" DATA:;charset=utf-8; BASE64,{base64.encodebytes(BODY).decode()}", f"data:,{quote_from_bytes(BODY)}#x"]
    urls.append(f"data:image/png;base64,{base64.urlsafe_b64encode(BODY).decode()}")
    assert fetch(urls) == [BODY] * 6


def test_a_bad_or_large_data_url_fails_and_no_redirect_leads_to_one(web):
    urls = ["data:image/png", "data:;base64,a*bc", "data:;base64,abcde", f"data:;base64,{TEXT}"]
    urls.append(web.add("/a", b"", 302, {"Location": "data:,abc"}))
    assert reasons(fetch(urls, max_download_size=5000)) == ["invalid_url"] * 3 + ["too_large", "bad_redirect"]


def test_a_bucket_url_needs_its_flag():
    for outcome in fetch(["s3://bucket/a.jpg", "gs://bucket/a.jpg"], allow_local_files=True):
        assert (outcome.reason, "--allow_bucket_urls" in outcome.message) == ("invalid_url", True)


def test_the_metadata_does_not_repeat_the_image_and_retry_and_repair_still_work(tmp_path):
    images = picture(0), picture(1, (400, 300))
    urls = [f"data:image/jpeg;base64,{base64.b64encode(image).decode()}" for image in images]
    (url_list := tmp_path / "list.txt").write_text("\n".join(urls))
    out, one = tmp_path / "out", {"processes_count": 1}
    img2shards.download(str(url_list), output_folder=str(out), max_download_size=len(images[0]), **one)
    saved, failed = metadata(out)
    assert saved["url"].startswith("data:image/jpeg;base64,sha256:")
    assert json.loads(members(out / "00000.tar")["000000000.json"])["url"] == saved["url"]
    assert (failed["reason"], failed["url"]) == ("too_large", urls[1])

    img2shards.retry(out, reasons=["too_large"], max_download_size=10**6, **one)
    assert [(row["status"], len(row["url"])) for row in metadata(out)] == [("success", 94)] * 2
    before = fingerprints(out)
    (out / "00000.tar").unlink()
    img2shards.verify(out, repair=True, max_download_size=10**6, **one)
    assert fingerprints(out) == before
