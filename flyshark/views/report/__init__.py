"""The one-file HTML report. See docs/views.md."""

from flyshark.views.report.page import write_report
from flyshark.views.report.survey import Survey

__all__ = ["Survey", "write_report"]
