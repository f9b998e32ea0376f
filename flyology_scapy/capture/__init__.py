"""Every input as one stream of records, and records as a capture file."""
