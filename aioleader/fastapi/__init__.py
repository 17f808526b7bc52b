"""Status routes, leader-only routes and forwarding to the leader, for FastAPI."""

try:
    from aioleader.fastapi._dependency import require_leader
    from aioleader.fastapi._forward import ForwardToLeader
    from aioleader.fastapi._router import router
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"aioleader.fastapi needs the extra 'fastapi', as {error.name} is missing: in a checkout "
        'of aioleader, run pip install ".[fastapi]"',
        name=error.name,
    ) from error

__all__ = ["ForwardToLeader", "require_leader", "router"]
