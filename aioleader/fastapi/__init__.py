"""Status routes, and routes that run on the leader or on a key's owner, for FastAPI."""

try:
    from aioleader.fastapi._dependency import require_leader, require_owner
    from aioleader.fastapi._router import router
    from aioleader.fastapi._to_leader import ForwardToLeader
    from aioleader.fastapi._to_owner import ForwardToOwner
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"aioleader.fastapi needs the extra 'fastapi', as {error.name} is missing: in a checkout "
        'of aioleader, run pip install ".[fastapi]"',
        name=error.name,
    ) from error

__all__ = ["ForwardToLeader", "ForwardToOwner", "require_leader", "require_owner", "router"]
