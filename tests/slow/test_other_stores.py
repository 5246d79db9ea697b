"""The real clients of Google Cloud Storage and Azure, against a server on loopback that refuses every request."""

import base64
import json

import pytest

from tests.running import run, write_list

# With its newer file system, gcsfs would ask Google itself about the bucket, whatever the endpoint.
VARIABLES = {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false", "NO_GCE_CHECK": "true", "NO_PROXY": "127.0.0.1"}


def google(endpoint):
    return "gs://images/out", {"token": "anon", "project": "test", "endpoint_url": endpoint}


def azure(endpoint):
    key = base64.b64encode(b"not a real key").decode()
    settings = f"DefaultEndpointsProtocol=http;AccountName=acme;AccountKey={key};BlobEndpoint={endpoint}/acme"
    return "abfs://images@acme.dfs.core.windows.net/out", {"connection_string": settings}


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("store", [google, azure])
def test_a_refusal_at_the_start_is_exit_2_and_names_the_folder(server, tmp_path, store, status):
    body = json.dumps({"error": {"code": status, "message": "No."}}).encode()
    server.fallback = lambda request: request.reply(body, status, {"Content-Type": "application/json"})
    url, options = store(server.url("").rstrip("/"))
    flags = {"output_folder": url, "storage_options": json.dumps(options), "work_dir": tmp_path}
    text = run(write_list(tmp_path / "l.tsv", [server.url("/a.jpg")]), **flags, env=VARIABLES, expect=2).text
    assert url in text
    assert "Check the credentials" in text
    assert server.count("/a.jpg") == 0 < len(server.requests)
