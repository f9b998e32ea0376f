"""Results as text, as a terminal UI and as an HTML report."""
