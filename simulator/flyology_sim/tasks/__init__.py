"""Tasks, their results, monitors and completion sets."""
