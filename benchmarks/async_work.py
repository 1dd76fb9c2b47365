"""The functions of the async rows. They are apart so that workers need not import asyncio."""

import asyncio


async def nothing(item: int) -> int:
    return item


async def nap(item: int) -> int:
    await asyncio.sleep(0.001)
    return item


FUNCTIONS = {"nothing": nothing, "nap": nap}
