from tests.election.conftest import candidate, diary, fake, suspend

__all__ = ["candidate", "diary", "fake", "suspend"]
