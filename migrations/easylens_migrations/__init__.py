"""Numbered steps that create and upgrade a bank's layout."""

from easylens_migrations.runner import migrate, open_or_create_bank

__all__ = ["migrate", "open_or_create_bank"]
