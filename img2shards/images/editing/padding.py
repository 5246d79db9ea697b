"""Where the pipeline still looks for these."""

from img2shards.images.padding import Unpadded, may_be_padded

__all__ = ["Unpadded", "may_be_padded"]
