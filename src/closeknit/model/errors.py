"""Errors that are the user's to cure. Anything else that is raised is a fault of ours."""


class CloseknitError(Exception):
    """Shown to the user as it is, with no traceback."""


class InputError(CloseknitError):
    """A file, flag or value is wrong."""

    def __init__(self, where: str, problem: str, cure: str) -> None:
        super().__init__(where, problem, cure)
        self.where = where
        self.problem = problem
        self.cure = cure

    def __str__(self) -> str:
        return f"{self.where}: {self.problem}. {self.cure}."
