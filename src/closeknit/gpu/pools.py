"""Which resource each GPU is offered under."""

from fnmatch import fnmatchcase

from closeknit.gpu.settings import NAMESPACE, GpuPool, GpuSettings, PoolMatch
from closeknit.model.gpu import Gpu


def driver_of(gpu: Gpu) -> str:
    return gpu.driver or "i915"


def full_name(resource: str) -> str:
    return resource if "/" in resource else f"{NAMESPACE}/{resource}"


def pool_named(name: str, settings: GpuSettings) -> GpuPool:
    """A name that is not configured is a driver's, and has the general settings."""
    name = full_name(name)
    general = GpuPool(
        name=name, shares=settings.shares, policy=settings.policy, distinct=settings.distinct
    )
    return next((pool for pool in settings.pools if pool.name == name), general)


def pool_of(gpu: Gpu, settings: GpuSettings) -> GpuPool:
    matching = (pool for pool in settings.pools if _matches(pool.match, gpu))
    return next(matching, None) or pool_named(driver_of(gpu), settings)


def _matches(match: PoolMatch, gpu: Gpu) -> bool:
    model = (gpu.model or "").lower()
    names = (model, f"intel {model}", model.rpartition(" ")[2])  # Arc B580, Intel Arc B580, B580
    return (
        match.kind in (None, gpu.kind)
        and (
            not match.models or any(fnmatchcase(n, m.lower()) for m in match.models for n in names)
        )
        and (not match.device_ids or gpu.device in match.device_ids)
        and (not match.addresses or gpu.address in match.addresses)
        and (not match.drivers or driver_of(gpu) in match.drivers)
    )
