"""The errors of a call. They stand for the commands' exit statuses."""


class UserError(Exception):
    """There is a mistake in the call. The message gives each problem with its fix, one in each line."""


class RunError(RuntimeError):
    """The run has failed."""


class TemporaryError(RunError):
    """The run was stopped by a signal or has lost a node. The same call resumes it, given the same run folder."""
