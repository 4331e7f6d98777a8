// The scale layout of Blackwell's tensor cores.
//
// A matrix of scales is padded with zeros and cut into tiles of 128 rows by 4 columns, which follow
// each other in row-major order. Each group is such a matrix of its own, right after the one
// before.
#pragma once
#include "groups.cuh"

constexpr int TILE_ROWS = 128, TILE_COLUMNS = 4;

// One line holds rows i, i + 32, i + 64 and i + 96: a tile is one 16-byte vector for each lane.
struct ScaleTile {
  uint4 lines[32];
  __device__ u32& row(int i) { return (&lines[i % 32].x)[i / 32]; }
  __device__ u8& at(int i, int column) { return reinterpret_cast<u8*>(&row(i))[column]; }
};

// Where a tile lies on the axis that is split into groups.
struct Place {
  int group;         // -1 past the last group, where a tile has nothing but padding
  int index, tiles;  // within the group, and how many the group has
  int first, left;   // the tile's first element, and how many the group has from there on

  // Its number in memory, when groups lie along the columns and `tile` counts those of all groups.
  __device__ i64 number(int tile, int row_tile, int row_tiles) const {
    return i64(tile - index) * row_tiles + i64(row_tile) * tiles + index;
  }
};

// Each group is padded to whole tiles of UNIT elements, and to LEAST tiles. The whole warp calls
// this, and sums the sizes of 32 groups at a time. Each lane may ask for another tile.
template <int UNIT, int LEAST>
__device__ inline Place locate(const Groups& groups, int length, int tile) {
  int lane = threadIdx.x % 32, passed = 0;
  Place place = {-1, 0, 1, 0, 0};
  for (int base = 0; base < groups.count && __any_sync(ALL_LANES, tile >= passed); base += 32) {
    int start = 0, end = 0, tiles = 0;
    if (base + lane < groups.count) {
      groups.check(base + lane, length);
      start = groups.start(base + lane), end = groups.end(base + lane);
      tiles = max(ceil_div(end - start, UNIT), LEAST);
    }

    int total = tiles + (lane ? 0 : passed), owner = 0;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      int below = __shfl_up_sync(ALL_LANES, total, step);
      if (lane >= step) total += below;
    }
#pragma unroll
    for (int step = 16; step; step /= 2)
      if (__shfl_sync(ALL_LANES, total, owner + step - 1) <= tile) owner += step;
    passed = __shfl_sync(ALL_LANES, total, 31);

    auto owners = [&](int value) { return __shfl_sync(ALL_LANES, value, owner); };
    int index = tile - owners(total - tiles), first = owners(start) + index * UNIT;
    Place candidate = {base + owner, index, owners(tiles), first, owners(end) - first};
    if (index >= 0 && tile < passed) place = candidate;
  }
  return place;
}
