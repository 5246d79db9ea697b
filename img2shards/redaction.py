"""Take the password and the signature out of a URL."""

import re


def without_secrets(url: str) -> str:
    # In Azure's container@account.dfs.core.windows.net, what looks like a user is the container.
    if not re.match(r"(abfss?|wasbs?|az)://[^/:@]*@", url):
        url = re.sub(r"(?<=://)[^/@]*@", "", url)
    return re.sub(r"\?.*=.*", "", url)
