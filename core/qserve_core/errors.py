"""The errors that qserve reports as one line, with no traceback."""


class QServeError(Exception):
    """A failure whose message names its cause."""


class CheckpointError(QServeError):
    """The checkpoint is damaged, incomplete or of a kind that cannot be read."""

    def __init__(self, message: str) -> None:
        # Names in it come from the checkpoint, and must not flood or steer a terminal.
        message = message if len(message) <= 4000 else f"{message[:2000]}...{message[-2000:]}"
        super().__init__("".join(char if char.isprintable() else ascii(char)[1:-1] for char in message))


class PluginError(QServeError):
    """A plugin breaks the contract."""


class RequestError(QServeError):
    """A prompt or a sampling field is invalid. `field` names it where one is to blame."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
