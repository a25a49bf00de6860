"""Adapters for other applications."""
