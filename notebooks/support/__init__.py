"""Helpers that only the book needs."""
