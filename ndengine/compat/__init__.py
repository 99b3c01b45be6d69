"""The names that MXNet's programs, and files saved earlier, expect to find."""
