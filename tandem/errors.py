"""The errors of a call, which stand for exit statuses, and those that a user's code raises."""


class UserError(Exception):
    """There is a mistake in the call.

    The message gives each problem with its fix, one in each line.
    """


class RunError(RuntimeError):
    """The run has failed."""


class TemporaryError(RunError):
    """The run was stopped by a signal or has lost a node.

    The same call resumes it, given the same run folder.
    """


class PolicyError(Exception):
    """From a reward function, tool or agent: the policy caused this failure, so it is a loss."""

    failure_kind = "policy"


class InfrastructureError(Exception):
    """From a reward function, tool or agent: this is not the policy's fault, so it is retried."""

    failure_kind = "infrastructure"
