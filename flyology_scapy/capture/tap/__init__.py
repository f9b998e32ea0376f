"""Record by standing in as the image: `image.run_tap` does it, and `wrapper.write_wrapper` deploys it.

The tap starts inside every upgrade's deadline, so these modules import as little as they can.
"""
