"""The closed list of reasons for which a row can fail."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reason:
    meaning: str
    remedy: str = ""
    transient: bool = False
    """Asking again later may succeed."""
    unanswered: bool = False
    """No server replied, so an outage of our own network looks the same."""
    status: str = "failed_to_download"


def _transient(meaning: str, remedy: str = "", *, unanswered: bool = False) -> Reason:
    return Reason(meaning, remedy, transient=True, unanswered=unanswered)


def _image(meaning: str, remedy: str = "") -> Reason:
    return Reason(meaning, remedy, status="failed_to_resize")


_LATER = "Run img2shards retry later."
_GONE = "Nothing brings it back, but --fallback_url_col can name a column with a mirror."
_OWNERS_WISH = "Do without these images, since the site's owner does not want them used."

REASONS: dict[str, Reason] = {
    "invalid_row": Reason(
        "The list's row is malformed or has no URL.", "Correct the line that the row's error_message names."
    ),
    "invalid_url": Reason(
        "The text is not an http, https or data URL.",
        "Check --url_col. Paths on disk need --allow_local_files, and s3:// or gs:// URLs need --allow_bucket_urls.",
    ),
    "file_unreadable": Reason("A local file is missing or cannot be read.", "Check the paths in the list."),
    "dns_not_found": Reason("The host's name does not exist.", _GONE, unanswered=True),
    "dns_timeout": _transient(
        "The DNS resolver did not answer, or failed.", "Try other resolvers with --dns_servers.", unanswered=True
    ),
    "connect": _transient("The host refused the connection, or cannot be reached.", _LATER, unanswered=True),
    "timeout": _transient("The host was silent or too slow.", "Raise --timeout.", unanswered=True),
    "disconnected": _transient("The connection ended before the reply was whole.", _LATER, unanswered=True),
    "proxy": _transient("The proxy failed or refused.", "Check HTTP_PROXY and HTTPS_PROXY.", unanswered=True),
    "tls": Reason(
        "The host's certificate is not valid, or no secure connection could be agreed on.",
        "Set SSL_CERT_FILE for a private authority, or pass --ignore_ssl_certificate.",
    ),
    "rate_limited": _transient(
        "The host answered 429, which means too many requests, or sent the picture that it sends when it is busy.",
        "Lower --max_per_host or --max_requests_per_second.",
    ),
    "blocked_by_host": _transient(
        "The host refused even URLs that it had served, for longer than --outage_patience.",
        "Wait, then retry with a lower --max_per_host.",
    ),
    "http_401": Reason("The host wants credentials.", "Send them with --header 'HOST=Authorization: ...'."),
    "http_403": Reason(
        "The host refuses the request, or the URL's signature has expired.",
        "Some hosts serve images only to their own pages: try --header 'Referer: https://THEIR-SITE/'.",
    ),
    "http_404": Reason("The image is not there.", _GONE),
    "http_408": _transient("The host gave up waiting for the request.", _LATER),
    "http_410": Reason("The image was removed.", _GONE),
    "http_4xx": Reason(
        "The host refused the request with another status from 400 to 499.",
        "The row's error_message has the status. Try the URL in a browser.",
    ),
    "http_500": _transient("The host had an internal error.", _LATER),
    "http_502": _transient("The host's gateway got a bad reply from the server behind it.", _LATER),
    "http_503": _transient("The host is overloaded or down.", "Retry later, with a lower --max_per_host."),
    "http_504": _transient("The host's gateway got no reply from the server behind it.", _LATER),
    "http_5xx": _transient("The host failed with another status from 500 to 599.", _LATER),
    "bad_redirect": Reason("A redirect loops or leads nowhere.", _GONE),
    "bad_response": Reason("The reply is not valid HTTP, or cannot be decompressed.", "Try the URL in a browser."),
    "too_large": Reason("The file is larger than --max_download_size.", "Raise --max_download_size."),
    "opted_out": Reason("A header of the reply, such as X-Robots-Tag: noai, forbids this use.", _OWNERS_WISH),
    "robots_txt": Reason("The site's robots.txt forbids the path, or training on it.", _OWNERS_WISH),
    "blocked_domain": Reason(
        "The URL, or a redirect from it, names a host in --blocked_domains.",
        "If you want the host after all, take it out of that file.",
    ),
    "blocked_address": Reason(
        "The host is on a private network, or is a cloud's metadata service.",
        "If the list is your own and names your own servers, pass --public_only False.",
    ),
    "placeholder": Reason('The host sent a stand-in, such as an "image not found" picture.', _GONE),
    "taken_down": Reason(
        "The picture was removed with img2shards takedown.", "Leave it so: the picture is never fetched again."
    ),
    "hash_mismatch": Reason(
        "The file does not have the hash that the list gives, so it has changed.",
        "Keep such rows with --keep_hash_mismatches.",
    ),
    "not_an_image": _image(
        "The reply or file is not an image. A reply is often a web page.",
        "Check that --url_col names images, and not their pages or other files.",
    ),
    "unsupported_format": _image(
        "The image is of a kind that cannot be decoded faithfully.",
        'The row\'s error_message names the kind. HEIC needs the "heif" extra.',
    ),
    "corrupt_image": _image("The image is cut short or damaged.", _GONE),
    "too_many_pixels": _image("The image has more pixels than --max_pixels.", "Raise --max_pixels."),
    "filtered": _image(
        "A size filter rejected the image.", "Check --min_image_size, --max_image_area and --max_aspect_ratio."
    ),
    "invalid_boxes": _image("The row's boxes are not lists of four numbers.", "Check --bbox_col."),
    "decoder_crash": _image(
        "The image crashed the decoder, also when it was tried alone.", "A newer Pillow may be able to decode it."
    ),
    "decoder_hang": _image("The image stalled the decoder, also when it was tried alone.", "Raise --stall_timeout."),
    "unknown": _transient("img2dataset recorded a message that fits no other reason.", "Run img2shards retry."),
}

TRANSIENT = frozenset(name for name, reason in REASONS.items() if reason.transient)
UNANSWERED = frozenset(name for name, reason in REASONS.items() if reason.unanswered)
BUSY = frozenset({"rate_limited", "http_503"})
"""By these a host asks us to come back later."""


def reason_for_status(status: int) -> str:
    """The reason for an HTTP status that brought no image."""
    if status == 429:
        return "rate_limited"
    for name in (f"http_{status}", f"http_{status // 100}xx"):
        if name in REASONS:
            return name
    return "bad_redirect" if status // 100 == 3 else "bad_response"
