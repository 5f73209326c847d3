"""Every route of a release is still served, on the same port and for the same methods."""

from pathlib import Path

import pytest

from tests.released.routes import routes

LISTS = sorted((Path(__file__).parents[1] / "fixtures").glob("routes-*.txt"))


@pytest.mark.parametrize("listing", LISTS, ids=lambda path: path.stem)
async def test_what_was_released_is_still_served(listing, tmp_path):
    assert set(listing.read_text().splitlines()) - set(await routes(tmp_path)) == set()
