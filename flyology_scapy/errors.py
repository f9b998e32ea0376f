"""The errors that are the input's or the user's, not ours."""


class FlysharkError(Exception):
    """One line that names the file, the place and the cause. Commands exit with 2."""


class DamagedCapture(FlysharkError):
    """The input is cut or corrupt. Raised after every record that could be read."""
