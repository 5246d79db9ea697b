import sys
from types import SimpleNamespace

import fsspec
import pytest

from img2shards.errors import StorageError, UsageError
from img2shards.storage import remote, retry


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=waits.append, time=lambda: 0))
    return waits


class Failing:
    """Raises each of the errors in turn, then answers."""

    def __init__(self, *errors):
        self.errors, self.calls = list(errors), 0

    def __call__(self):
        self.calls += 1
        if self.errors:
            raise self.errors.pop(0)
        return "answer"


def s3_error(code):
    """As s3fs raises it: an OSError caused by botocore's error."""
    error, cause = PermissionError(code), Exception()
    cause.response = {"Error": {"Code": code}}
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("location", "path"),
    [("images", "images"), ("a:b/c", "a:b/c"), ("file:///data/x", "/data/x"), ("s3://bucket/x", None)],
)
def test_a_location_is_a_path_or_a_remote_url(location, path):
    assert remote.local_path(location) == path


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("s3://key:secret@bucket/x", "s3://bucket/x"),
        ("https://host/list.csv?signature=secret", "https://host/list.csv"),
        ("hf://datasets/name/repo@main/x", "hf://datasets/name/repo@main/x"),
        ("abfss://images@acme.dfs.core.windows.net/x?sig=secret", "abfss://images@acme.dfs.core.windows.net/x"),
        ("abfs://acme:secret@images/x", "abfs://images/x"),
        ("what?a=b", "what?a=b"),
    ],
)
def test_a_location_is_shown_without_its_secrets(location, shown):
    assert remote.redact(location) == shown


@pytest.mark.parametrize(
    ("protocol", "package", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("hf", "huggingface_hub", "hf")]
)
def test_a_missing_back_end_names_its_extra(protocol, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, protocol, raising=False)
    with pytest.raises(ImportError):
        fsspec.get_filesystem_class(protocol)
    with pytest.raises(UsageError, match=f'{protocol}:// needs the "{extra}" extra'):
        remote.connect(f"{protocol}://bucket/x", None)


def test_an_unknown_protocol_is_a_usage_error_that_hides_the_password():
    with pytest.raises(UsageError, match="Cannot open nonesuch://host/x") as raised:
        remote.connect("nonesuch://me:secret@host/x", None)
    assert "secret" not in str(raised.value)


def test_passing_errors_are_retried_with_waits_that_double(waits):
    call = Failing(ConnectionResetError(), TimeoutError(), s3_error("ExpiredToken"), ValueError("cut"))
    assert retry.retrying(call, "read x") == "answer"
    assert len(waits) == 4
    for number, wait in enumerate(waits):
        assert 0.5 <= wait / (retry.FIRST_WAIT * 2**number) <= 1


def test_a_lasting_error_is_exit_75_and_names_the_object_but_no_secret(waits):
    call = Failing(*[OSError('No route to "http://me:secret@store/b/k?token=secret".')] * 100)
    with pytest.raises(StorageError) as raised:
        retry.retrying(call, "read s3://b/k")
    assert str(raised.value) == 'Could not read s3://b/k, in 7 attempts: No route to "http://store/b/k".'
    assert (call.calls, raised.value.exit_code) == (7, 75)


def busy(status, **headers):
    """As aiohttp raises it."""
    error = OSError(f"HTTP {status}")
    error.status, error.headers = status, {name.replace("_", "-"): value for name, value in headers.items()}
    return error


@pytest.mark.parametrize(("value", "seconds"), [("120", 120), ("Thu, 01 Jan 1970 00:01:30 GMT", 90), ("soon", 0)])
def test_retry_after_is_obeyed_in_full(waits, value, seconds):
    assert retry.retrying(Failing(busy(503, Retry_After=value)), "read k") == "answer"
    assert seconds < sum(waits) <= seconds + retry.FIRST_WAIT


@pytest.mark.parametrize("error", [busy(429), OSError("SlowDown")])
def test_a_store_that_stays_throttled_is_tried_for_over_five_minutes_and_not_for_ever(waits, error):
    error.response = None if hasattr(error, "status") else {"Error": {"Code": "SlowDown"}}
    with pytest.raises(StorageError):
        retry.retrying(Failing(*[error] * 100), "read k")
    assert 360 < sum(waits) < 900


def test_a_wait_of_an_hour_is_exit_75_at_once_and_is_named(waits):
    with pytest.raises(StorageError, match="asks us to wait 3,600 s"):
        retry.retrying(Failing(busy(429, Retry_After="3600")), "read k")
    assert waits == []


@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [
        (FileNotFoundError("k"), FileNotFoundError, "k"),
        (FileExistsError("k"), FileExistsError, "k"),
        (s3_error("AccessDenied"), UsageError, "Not allowed to read k: AccessDenied. Check the credentials"),
        (type("NoCredentialsError", (Exception,), {})(), UsageError, "Check the credentials"),
        (TypeError("got an unexpected keyword argument 'kye'"), UsageError, "'kye'. Check the URL and --storage_op"),
        (ValueError("Invalid endpoint: nowhere"), UsageError, "--storage_options"),
    ],
)
def test_what_no_attempt_can_mend_is_raised_at_once(error, kind, text):
    call = Failing(error)
    with pytest.raises(kind, match=text):
        retry.retrying(call, "read k")
    assert call.calls == 1


def test_a_refusal_of_what_was_allowed_before_is_retried_and_then_exit_75(waits):
    lapsed = type("NoCredentialsError", (Exception,), {})()
    assert retry.retrying(Failing(lapsed, s3_error("AccessDenied")), "read k", allowed_before=True) == "answer"
    with pytest.raises(StorageError, match="Could not read k, in 7 attempts: NoCredentialsError"):
        retry.retrying(Failing(*[lapsed] * 100), "read k", allowed_before=True)


class ShortReads:
    """A store whose first `bad` replies lack their last byte."""

    def __init__(self, data, bad):
        self.data, self.bad = data, bad

    def cat_file(self, path, start, end):
        self.bad -= 1
        return self.data[start : end - (self.bad >= 0)]


def test_a_short_read_is_asked_for_again(waits):
    data = bytes(range(256))
    with remote.open_object(ShortReads(data, 3), "k", len(data), "s3://b/k", buffer_size=16) as file:
        assert file.read(10) + file.read() == data


def test_reads_that_stay_short_are_a_fault_and_never_the_end_of_the_data(waits):
    file = remote.open_object(ShortReads(b"12345", 100), "k", 5, "s3://b/k")
    with file, pytest.raises(StorageError, match=r"read s3://b/k.*got 4 of 5 bytes"):
        file.read()
