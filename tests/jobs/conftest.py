from tests.election.conftest import candidate, diary, fake, suspend
from tests.faults.conftest import account, new_account

__all__ = ["account", "candidate", "diary", "fake", "new_account", "suspend"]
