"""Hold a real agent against the model: the oracle for any script, and the conformance suite."""
