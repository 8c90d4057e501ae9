"""The order in which a product's programs take its tiles."""

import triton
import triton.language as tl


@triton.jit
def tile_position(tile, tiles_m, tiles_n, group):
    """How many tiles lie above it, and how many to its left.

    Tiles go down `group` rows of tiles and then across, so that those in flight share operands in the cache.
    """
    top, within = tile // (group * tiles_n) * group, tile % (group * tiles_n)
    height = tl.minimum(tiles_m - top, group)
    return top + within % height, within // height
