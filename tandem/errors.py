"""The errors of a call, which stand for the commands' exit statuses, and those that a user's code
can raise."""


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
    """Raised by a reward function, a tool or an agent: the policy has caused this failure, so it
    counts as a loss."""

    failure_kind = "policy"


class InfrastructureError(Exception):
    """Raised by a reward function, a tool or an agent: the policy cannot have caused this, so it is
    tried again."""

    failure_kind = "infrastructure"
