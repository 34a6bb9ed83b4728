"""The subcommands. Each one parses its options, calls the library and prints the result."""
