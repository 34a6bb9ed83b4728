"""The store of a bank in a directory, searched by Qdrant Edge."""
