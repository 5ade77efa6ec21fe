"""The exceptions. An argument of the wrong Python type raises TypeError, as anywhere."""


class Error(Exception):
    """The base of opdock's exceptions."""


class InvalidError(Error, ValueError):
    """A name, an option, a shape, a dtype or an index is wrong."""


class UnsupportedError(Error):
    """No device takes a node. The message has each device's reason."""


class NoRoomError(Error, MemoryError):
    """The host or the devices lack the memory."""


class DeviceError(Error):
    """A plugin or its driver failed."""


class FileError(Error, OSError):
    """A file is missing, damaged or of a kind that opdock does not run, or a download failed."""


class Cancelled(Error):
    """The call's `cancel` event was set."""
