"""The store of a bank on a Qdrant server."""
