"""The package's one exception."""


class Error(RuntimeError):
    """moonpool could not be installed, or could not do what was asked."""
