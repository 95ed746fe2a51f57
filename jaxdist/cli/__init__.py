"""The command line and its built-in models."""
