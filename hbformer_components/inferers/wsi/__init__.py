"""Streaming inference on whole-slide images. Requires the `slide` extra."""
