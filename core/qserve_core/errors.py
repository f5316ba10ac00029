"""The errors that qserve reports as one line, with no traceback."""


class QServeError(Exception):
    """A failure whose message names its cause."""


class CheckpointError(QServeError):
    """The checkpoint is damaged, incomplete or of a kind that cannot be read."""


class PluginError(QServeError):
    """A plugin breaks the contract."""


class RequestError(QServeError):
    """A prompt or a sampling field is invalid. `field` names it where one is to blame."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
