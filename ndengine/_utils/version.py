"""The version of ndengine."""

VERSION = "0.1.0"
