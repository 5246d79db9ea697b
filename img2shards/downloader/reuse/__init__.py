"""Take images from an earlier download, by URL. The parent finds them, and the workers read and judge them."""
