"""The sections of a report, each with its notes, plots and tables."""
