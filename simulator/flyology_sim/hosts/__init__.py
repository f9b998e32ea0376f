"""Time, lanes, processes and clients: what the peers run on."""
