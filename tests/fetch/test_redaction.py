import pyarrow.compute as pc
import pytest

from img2shards.redaction import MAY_HOLD_SECRET, is_redacted, redact, without_secrets

AMZ = "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=KEY%2F1&X-Amz-Date=1&X-Amz-Security-Token=t"
SECRETS = {
    "https://me:p@ss@a.test/x@2x.jpg": "https://REDACTED@a.test/x@2x.jpg",
    "HTTP:/token@a.test/x": "HTTP:/REDACTED@a.test/x",
    "https://me:two words@a.test/x": "https://REDACTED@a.test/x",
    'https://a.test/x?sv=1&rscd=inline; name="a b"&sig=ab': 'https://a.test/x?rscd=inline; name="a b"&sig=REDACTED',
    "//a.test/?u=//b.test/?X-Amz-Signature=ab": "//a.test/?u=//b.test/?X-Amz-Signature=REDACTED",
    "//a.test/?u=https%3A%2F%2Fb.test%2Fx%3FX-Amz-Signature%3Dab&w=1": (
        "//a.test/?u=https%3A%2F%2Fb.test%2Fx%3FX-Amz-Signature%3DREDACTED&w=1"
    ),
    "//a.test/fit/https%253A%252F%252Fme%253Apw%2540b.test": "//a.test/fit/https%253A%252F%252FREDACTED%2540b.test",
    "//me:pw@a.test/x": "//REDACTED@a.test/x",
    "me:pw@a.test:8080/x": "REDACTED@a.test:8080/x",
    "//a.test/?to=/x%3FX-Amz-Signature%3Dab": "//a.test/?to=/x%3FX-Amz-Signature%3DREDACTED",
    "abfs://me:secret@images/x": "abfs://REDACTED@images/x",
    "s3://key:secret@bucket/x": "s3://REDACTED@bucket/x",
    f"https://a.test/x?{AMZ}&X-Amz-Signature=ab&versionId=3": "https://a.test/x?versionId=3&X-Amz-Signature=REDACTED",
    "https://a.test/x?AWSAccessKeyId=K&amp;Expires=1&amp;Signature=a%3D": "https://a.test/x?Signature=REDACTED",
    "https://a.test/x?Policy=p&Signature=a~_&Key-Pair-Id=K#top": "https://a.test/x?Signature=REDACTED#top",
    "https://a.test/x?GoogleAccessId=me@a.test&Expires=1&Signature=a": "https://a.test/x?Signature=REDACTED",
    "https://a.test/x?x-goog-credential=K&x-goog-signature=ab": "https://a.test/x?x-goog-signature=REDACTED",
    "a.test/x?sp=r&se=2030-01-01T00:00:00Z&sv=2022&sr=b&sig=a%2B=&w=1": "a.test/x?w=1&sig=REDACTED",
}
HARMLESS = [
    "See http://a.test: a photo by @me. Nice? Me & you, sig=nal.",
    "https://a.test/x@2x.jpg?to=me@a.test",
    "https://a.test/x?w=1&sig=ab&signature=cd",
    "https://a.test/?u=https%3a%2f%2fb.test%2fx%402x.jpg",
    "https://a.test?from=me@b.test",
    "abfss://container@account.dfs.core.windows.net/x",
    "https://a.test/x?name=REDACTED",
]


@pytest.mark.parametrize(("url", "stored"), SECRETS.items())
def test_a_password_or_a_clouds_signature_is_taken_out(url, stored):
    assert redact(url) == redact(stored) == stored
    assert (is_redacted(url), is_redacted(stored)) == (False, True)
    assert pc.match_substring_regex(url, MAY_HOLD_SECRET).as_py()


@pytest.mark.parametrize("url", HARMLESS)
def test_any_other_url_stays_whole(url):
    assert (redact(url), is_redacted(url)) == (url, False)


def test_the_urls_in_a_message_are_redacted_and_its_words_stay():
    message = "Row 3 has 'https://me:pw@a.test/x?sv=1&sig=ab', not http://a.test/y?X-Amz-Signature=cd. Ask me@a.test."
    assert redact(message) == (
        "Row 3 has 'https://REDACTED@a.test/x?sig=REDACTED', not http://a.test/y?X-Amz-Signature=REDACTED. "
        "Ask me@a.test."
    )


def test_the_address_of_a_list_is_shown_without_user_or_query():
    assert without_secrets("https://me:pw@a.test/list.csv?token=ab") == "https://a.test/list.csv"
