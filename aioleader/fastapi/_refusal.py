"""How a replica says that it cannot serve a request that is meant for the leader."""

from enum import StrEnum

from fastapi import HTTPException, status


class Refusal(StrEnum):
    NOT_LEADER = "not_leader"
    NO_LEADER = "no_leader"
    NO_ADDRESS = "no_address"
    LEADERSHIP_LOST = "leadership_lost"
    UNREACHABLE = "unreachable"

    def error(self, holder: str | None) -> HTTPException:
        detail = {"reason": self.value, "message": _MESSAGES[self], "holder": holder}
        if self is Refusal.UNREACHABLE:
            return HTTPException(status.HTTP_502_BAD_GATEWAY, detail)
        if self is Refusal.LEADERSHIP_LOST:  # Not 503, which service meshes send again.
            return HTTPException(status.HTTP_500_INTERNAL_SERVER_ERROR, detail)
        return HTTPException(status.HTTP_503_SERVICE_UNAVAILABLE, detail, {"Retry-After": "1"})


_MESSAGES = {
    Refusal.NOT_LEADER: "This replica does not lead. The request did not run.",
    Refusal.NO_LEADER: "This replica knows of no leader. The request did not run.",
    Refusal.NO_ADDRESS: "The leader gave no http or https address. The request did not run.",
    Refusal.LEADERSHIP_LOST: "The term ended during the request, which may have run.",
    Refusal.UNREACHABLE: "The leader did not answer. The request may have run.",
}
