"""The versions of the libraries on which the stored bytes depend."""

from importlib.metadata import version

from PIL import __version__, features


def library_versions() -> dict[str, str]:
    turbo = features.version("libjpeg_turbo")
    libjpeg = f"turbo {turbo}" if turbo else str(features.version("jpg"))
    return {"Pillow": __version__, "libjpeg": libjpeg, "simplejpeg": version("simplejpeg")}
