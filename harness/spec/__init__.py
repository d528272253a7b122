"""Specs: reading them as people type them, checking them, and writing them out resolved."""
