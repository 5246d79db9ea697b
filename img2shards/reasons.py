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


REASONS: dict[str, Reason] = {
    "invalid_row": Reason("The list's row is malformed or has no URL.", "Mend the line that error_message names."),
    "invalid_url": Reason(
        "The text is not an http, https or data URL.",
        "Check --url_col. Paths on disk need --allow_local_files, and s3:// or gs:// --allow_bucket_urls.",
    ),
    "file_unreadable": Reason("A local file is missing or cannot be read.", "Check the paths in the list."),
    "dns_not_found": Reason("The host name does not exist.", unanswered=True),
    "dns_timeout": _transient(
        "The resolver did not answer, or failed.", "Try other resolvers with --dns_servers.", unanswered=True
    ),
    "connect": _transient("The connection was refused, or the host is unreachable.", unanswered=True),
    "timeout": _transient("The server was silent or too slow.", "Raise --timeout.", unanswered=True),
    "disconnected": _transient("The connection ended before the reply was whole.", unanswered=True),
    "proxy": _transient("The proxy failed or refused.", "Check HTTP_PROXY and HTTPS_PROXY.", unanswered=True),
    "tls": Reason(
        "The certificate or the handshake is bad.",
        "Set SSL_CERT_FILE for a private authority, or pass --ignore_ssl_certificate.",
    ),
    "rate_limited": _transient("The host answered 429.", "Lower --max_per_host or --max_requests_per_second."),
    "blocked_by_host": _transient(
        "The host began to refuse even URLs that it had served.", "Wait, then retry with a lower --max_per_host."
    ),
    "http_401": Reason("The host wants credentials.", "Send them with --header."),
    "http_403": Reason("The host refuses the request."),
    "http_404": Reason("The image is not there."),
    "http_408": _transient("The host gave up waiting for the request."),
    "http_410": Reason("The image was removed."),
    "http_4xx": Reason("Another client error status."),
    "http_500": _transient("The host had an internal error."),
    "http_502": _transient("The host's gateway got a bad reply."),
    "http_503": _transient("The host is overloaded or down.", "Lower --max_per_host."),
    "http_504": _transient("The host's gateway timed out."),
    "http_5xx": _transient("Another server error status."),
    "bad_redirect": Reason("A redirect loops or leads nowhere."),
    "bad_response": Reason("The reply is not valid HTTP, or cannot be decompressed."),
    "too_large": Reason("The body is over the size cap.", "Raise --max_download_size."),
    "opted_out": Reason("X-Robots-Tag or another header forbids this use."),
    "robots_txt": Reason("robots.txt forbids the path, or training on it."),
    "blocked_domain": Reason("The host is in --blocked_domains."),
    "blocked_address": Reason("The address is link-local, or private where that is not allowed."),
    "placeholder": Reason('The reply is a known "image removed" stand-in.'),
    "hash_mismatch": Reason("The bytes do not have the list's hash.", "Keep such rows with --keep_hash_mismatches."),
    "not_an_image": _image("The body is not an image; often it is a web page."),
    "unsupported_format": _image("The image's format cannot be decoded.", 'HEIC needs the "heif" extra.'),
    "corrupt_image": _image("The image is truncated or damaged."),
    "too_many_pixels": _image("The image's header declares too many pixels.", "Raise --max_pixels."),
    "filtered": _image(
        "A size filter rejected the image.", "Check --min_image_size, --max_image_area and --max_aspect_ratio."
    ),
    "invalid_boxes": _image("The row's boxes are not lists of four numbers.", "Check --bbox_col."),
    "decoder_crash": _image("The image crashed the decoder, also when tried alone."),
    "decoder_hang": _image("The image stalled the decoder, also when tried alone.", "Raise --stall_timeout."),
    "unknown": _transient("img2dataset recorded a message that fits no other reason."),
}

TRANSIENT = frozenset(name for name, reason in REASONS.items() if reason.transient)
UNANSWERED = frozenset(name for name, reason in REASONS.items() if reason.unanswered)


def reason_for_status(status: int) -> str:
    """The reason for an HTTP status that brought no image."""
    if status == 429:
        return "rate_limited"
    for name in (f"http_{status}", f"http_{status // 100}xx"):
        if name in REASONS:
            return name
    return "bad_response"
