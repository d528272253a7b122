"""Run folders: writing them so that no crash damages them, and reading them back."""
