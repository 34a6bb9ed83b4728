"""Assembly, publication and maintenance of a bank's versions."""
