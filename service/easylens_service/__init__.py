"""The study service: HTTP routes that scan whole studies in worker processes, alone or beside vLLM."""
