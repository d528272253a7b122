"""One HTML page about one run or many, with its tables and figures as files too."""

from harness.reporting.page import Report, build_report

__all__ = ["Report", "build_report"]
