"""Loads a substrate's config, and applies a variant's changes to the settings that it builds."""
