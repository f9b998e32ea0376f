"""Deploy the tap of `record.tap`: `wrapper` writes a script, and the script runs `wrapped`.

Deployed scripts name `wrapped.py` by its path and its module, and outlive a release, so it cannot move.
"""
