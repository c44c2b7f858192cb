class Error(Exception):
    """Whatever the runtime reports. The base of `UsageError` and `SettingsError`."""


class UsageError(Error):
    """A bad argument, a call out of order, or something that accel does not support."""


class SettingsError(Error):
    """The settings are wrong in themselves, or are not the checkpoint's."""


class PeerFailed(SystemExit):
    """Another worker failed, and this one has done its part in the rescue.

    It ends the program quietly, so that only the culprit's traceback is seen.
    """
