"""The typed graph: how an op is declared, and the nodes that applying it makes."""
