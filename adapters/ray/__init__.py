"""Running a stage, or a whole pipeline, on a Ray cluster."""

from asyncpipe.adapters.ray.host import RayHost as RayHost
from asyncpipe.adapters.ray.pool import RayPool as RayPool
