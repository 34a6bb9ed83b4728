"""Encoding of cases, and the feature tables that a bank stores for them."""
