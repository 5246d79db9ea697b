"""Folders that img2dataset wrote: recognise them, and take them over."""
