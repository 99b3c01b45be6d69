"""Run array code on stand-ins, to get its graph."""
