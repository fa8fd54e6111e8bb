"""Saving and loading: the file container, the codecs, and the formats of earlier releases."""
