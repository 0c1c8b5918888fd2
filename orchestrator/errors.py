"""Failures that users are told about in one message, without a traceback."""


class TrimtabError(Exception):
    """A run that failed."""

    exit_code = 1


class InputError(TrimtabError):
    """A bad spec, file or flag."""

    exit_code = 2
