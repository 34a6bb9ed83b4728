"""The code that runs inside a vLLM worker process."""
