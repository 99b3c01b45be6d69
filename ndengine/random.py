"""Seeding. One seed fixes every random choice that ndengine makes."""

from ndengine.storage.random import seed

__all__ = ["seed"]
