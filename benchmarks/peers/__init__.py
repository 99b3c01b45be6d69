"""One module for each library. Each has a subclass of `peers.library.Library`."""
