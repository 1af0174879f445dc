"""Bytes and text from files, wherever they lie."""
