"""One pod against one kind of node."""

from closeknit.model.pod import Pod
from closeknit.scheduling.digest import Digest
from closeknit.scheduling.fit import Fit
from closeknit.scheduling.kind import Kind


class Screen:
    def __init__(self, kind: Kind, pod: Pod) -> None:
        self.needs_agent = True

    def fit(self, digest: Digest) -> Fit | None:
        return None

    def score(self, digest: Digest) -> int:
        return 10
