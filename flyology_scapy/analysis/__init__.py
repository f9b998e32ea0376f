"""What the records mean: transactions, findings, fields and filters."""
