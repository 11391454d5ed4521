"""The launcher's exception."""


class LaunchError(Exception):
    """The program or a tool cannot be started as asked. The message is one line, for the user."""
