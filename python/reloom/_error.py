"""The exception that the extension raises too."""


class Error(RuntimeError):
    """Bad input or a failed operation. The message names the cause."""

    # Tracebacks and pickles use the public name.
    __module__ = "reloom"
