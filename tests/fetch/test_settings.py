import subprocess
import sys

import pytest

from img2shards.errors import OptionError, UsageError
from img2shards.fetch.preflight import check
from img2shards.options.fetch import FetchOptions
from img2shards.reasons import REASONS


@pytest.mark.parametrize("header", ["secret", "A B: secret", "A: secret\r\nB: c", "=A: secret", "Content-Length: 1"])
def test_a_bad_header_is_refused_without_repeating_it(header):
    with pytest.raises(OptionError, match="--header must be") as caught:
        FetchOptions(header=header)
    assert "secret" not in str(caught.value)


def test_a_header_keeps_its_commas_and_stays_out_of_repr():
    assert FetchOptions(header="A: b, c").header == ("A: b, c",)
    assert FetchOptions(header=('["A: b, c", "D: e"]', "h.test:81=F: g")).header == (
        "A: b, c",
        "D: e",
        "h.test:81=F: g",
    )
    assert "secret" not in repr(FetchOptions(header={"A": "secret"}))


def test_dns_servers_must_be_addresses():
    assert FetchOptions(dns_servers="127.0.0.1:5353,::1").dns_servers == ("127.0.0.1:5353", "::1")
    assert FetchOptions(dns_servers="[::1]:53").dns_servers == ("[::1]:53",)
    for bad in ("dns.test", "127.0.0.1:0", "127.0.0.1:x", "127.0.0"):
        with pytest.raises(OptionError, match="IP or IP:PORT"):
            FetchOptions(dns_servers=bad)


def test_a_user_agent_must_be_one_line():
    with pytest.raises(OptionError, match="--user_agent must"):
        FetchOptions(user_agent="a\nb")


def test_a_bad_file_of_domains_is_found_before_any_work(tmp_path):
    path = tmp_path / "domains.txt"
    with pytest.raises(OptionError, match="No such file"):
        check(FetchOptions(blocked_domains=path))
    path.write_text("a.test\nhttp://b.test/\n")
    with pytest.raises(OptionError, match="Line 2"):
        check(FetchOptions(blocked_domains=path))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("REQUESTS_CA_BUNDLE", "/no/such/file"),
        ("CURL_CA_BUNDLE", __file__),
        ("HTTPS_PROXY", "socks5://me:secret@a.test:1"),
        ("SSL_CERT_FILE", "/no/such/file"),
        ("SSL_CERT_FILE", __file__),
    ],
)
def test_a_bad_variable_is_found_before_any_work(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=name) as caught:
        check(FetchOptions())
    assert "secret" not in str(caught.value)


def test_the_preflight_imports_no_aiohttp():
    code = "import sys, img2shards.fetch.preflight; sys.exit('aiohttp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_every_reason_has_a_meaning_and_a_remedy_in_whole_sentences():
    assert [name for name, reason in REASONS.items() if reason.meaning[-1:] + reason.remedy[-1:] != ".."] == []
    assert "Referer" in REASONS["http_403"].remedy
