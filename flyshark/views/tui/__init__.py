"""The terminal UI. See docs/views.md."""
