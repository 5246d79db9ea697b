import pytest

from img2shards.display.summary import tell_summary
from img2shards.downloader.summary import Summary


@pytest.mark.parametrize(
    ("reasons", "said", "unsaid"),
    [
        ({"dns_timeout": 80, "http_404": 20}, ["--dns_servers", "80 rows may work later", "retry 'my shards'"], []),
        ({"http_404": 95, "dns_timeout": 5}, ["5 rows may work later"], ["--dns_servers"]),
        ({"http_404": 100}, ["100  http_404"], ["retry"]),
    ],
)
def test_the_summary_gives_the_remedy_of_a_dominant_reason(capsys, reasons, said, unsaid):
    tell_summary(Summary(output_folder="my shards", rows=1000, saved=900, reasons=reasons, complete=True), "text")
    text = capsys.readouterr().out
    assert [words for words in said + unsaid if words in text] == said
