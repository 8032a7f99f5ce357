"""Helpers that every room shares. They import no room."""
