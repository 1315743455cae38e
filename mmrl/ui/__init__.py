"""The report and the demo."""
