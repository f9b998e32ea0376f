"""Record by standing in as the image: `image.run_tap` does it.

The tap starts inside every upgrade's deadline, so these modules import as little as they can.
"""
