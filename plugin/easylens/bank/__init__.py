"""The bank: its schema, its versions, and the filesystem and Qdrant server stores. It never imports torch."""
