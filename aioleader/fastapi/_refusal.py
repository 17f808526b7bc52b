"""How a replica says that it cannot serve a request that is for the leader or a key's owner."""

from enum import StrEnum

from fastapi import HTTPException, status


class Refusal(StrEnum):
    NOT_LEADER = "not_leader"
    NO_LEADER = "no_leader"
    NOT_OWNER = "not_owner"
    NO_OWNER = "no_owner"
    NO_ADDRESS = "no_address"
    LEADERSHIP_LOST = "leadership_lost"
    UNREACHABLE = "unreachable"

    def error(self, holder: str | None) -> HTTPException:
        """`holder` is the identity of the leader or of the key's owner, if that is known."""
        detail = {"reason": self.value, "message": _MESSAGES[self], "holder": holder}
        if self is Refusal.UNREACHABLE:
            return HTTPException(status.HTTP_502_BAD_GATEWAY, detail)
        if self is Refusal.LEADERSHIP_LOST:  # A service mesh would send it again after a 503.
            return HTTPException(status.HTTP_500_INTERNAL_SERVER_ERROR, detail)
        return HTTPException(status.HTTP_503_SERVICE_UNAVAILABLE, detail, {"Retry-After": "1"})


_MESSAGES = {
    Refusal.NOT_LEADER: "This replica does not lead. The request did not run.",
    Refusal.NO_LEADER: "This replica knows of no leader. The request did not run.",
    Refusal.NOT_OWNER: "The replica does not own this key. The request did not run.",
    Refusal.NO_OWNER: "This key has no owner that can be reached. The request did not run.",
    Refusal.NO_ADDRESS: "The holder gave no http or https address. The request did not run.",
    Refusal.LEADERSHIP_LOST: "The term ended during the request, which may have run.",
    Refusal.UNREACHABLE: "The holder did not answer. The request may have run.",
}
