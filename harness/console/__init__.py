"""The terminal: messages, progress, signals, and redirecting what libraries print."""
