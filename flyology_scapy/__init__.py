"""Read, check and build the traffic of Flyology process upgrades."""
