// The CPU kernel. An instruction set includes this after its primitives; see Note [Lanes].
//
// Each tile passes through fp32 in the cache, in two stages. One knows the dtype and the rotation,
// and the other the format, so no code is compiled for every combination of them.
#include "../codecs.h"

constexpr int kMaxGroups = kMaxBlockSize / kGroupSize;

enum Turn { kFirstStage, kSecondStage };

struct Tile {
  Group groups[kMaxGroups];
  alignas(F) float gains[kMaxBlockSize + kGroupSize];  // spread_gains writes past the end.
  uint32_t signs[kMaxGroups];
  uint32_t noise_words[kMaxGroups];
  float scales[kMaxGroups];
  int size;                  // In elements.
  int block_shift;           // From a group's index to its block's.
  uintptr_t next_values[2];  // Where the two halves of the next tile's values begin.
  int half_group_bytes;      // Of values.

  // The first stage asks for one half of the next tile's values and the second for the other, a
  // little with each group. So memory works all the while, and not in bursts.
  ZPP_INLINE void prefetch(Turn turn, int64_t group) const {
    __builtin_prefetch(reinterpret_cast<const void*>(next_values[turn] + group * half_group_bytes));
  }

  ZPP_INLINE int group_count() const { return ceil_shift(size, 5); }
  ZPP_INLINE int block_count() const { return ceil_shift(group_count(), block_shift); }
  ZPP_INLINE int begin(int block) const { return block << block_shift; }
  ZPP_INLINE int end(int block) const {
    return begin(block + 1) < group_count() ? begin(block + 1) : group_count();
  }
};

#include "code_stage.h"
#include "gain_stage.h"
#include "value_stage.h"

using ValueStage = void(const Problem&, Tile&, void*);
using CodeStage = void(const Problem&, Tile&, uint8_t*);

template <typename T>
ValueStage* value_stage(Action action) {
  if (action == Action::kEncode) return read_values<T>;
  return action == Action::kAdd ? write_values<T, true> : write_values<T, false>;
}

template <typename Codec>
struct Encoding {
  static CodeStage* get() { return write_codes<Codec>; }
};

template <typename Codec>
struct Decoding {
  static CodeStage* get() { return read_codes<Codec>; }
};

bool run_tiles(const Problem& problem, int64_t first, int64_t last) {
  if (problem.action == Action::kMeasure) {
    for (; first < last; ++first) measure(problem, problem.pieces[first]);
    return true;
  }
  const bool encode = problem.action == Action::kEncode;
  CodeStage* const on_codes =
      encode ? for_codec<Encoding>(problem.format) : for_codec<Decoding>(problem.format);
  ValueStage* const on_values =
      problem.dtype == Dtype::kFloat32    ? value_stage<float>(problem.action)
      : problem.dtype == Dtype::kBfloat16 ? value_stage<Bfloat16>(problem.action)
                                          : value_stage<Float16>(problem.action);
  if (!on_codes) return false;

  Tile tile;
  ColumnGains column_gains;
  tile.block_shift = problem.block_shift - 5;
  // The stages take whole groups, so the codes of a tile with a short one pass through here.
  uint8_t padded[kMaxGroups * 4 * kMaxBits];
  const int64_t tile_size = int64_t{1} << tile_shift(problem);
  int64_t row = first / tiles_per_row(problem), column = first % tiles_per_row(problem) * tile_size;
  for (; first < last; ++first, column += tile_size) {
    if (column >= problem.columns) ++row, column = 0;
    tile.size = problem.columns - column < tile_size ? problem.columns - column : tile_size;
    if (problem.stochastic) {
      const int64_t position = group_index(problem, row, column);
      for (int g = 0, end = tile.group_count(); g < end; ++g) {
        tile.noise_words[g] = noise_word(problem.noise_key, position + g);
      }
    }
    for (int i = 0; problem.rotate && i * kLanes < tile.group_count(); ++i) {
      const U counters = as_unsigned(positions(i)) + static_cast<uint32_t>(column / kGroupSize);
      write(tile.signs + i * kLanes, keyed_hash(problem.sign_key, counters));
    }
    void* values = static_cast<char*>(problem.values) +
                   (row * problem.columns + column) * value_bytes(problem);
    uint8_t* codes =
        problem.codes + row * code_bytes(problem, problem.columns) + code_bytes(problem, column);
    const int64_t first_block = row * blocks_per_row(problem) + (column >> problem.block_shift);
    if (is_balanced(problem)) {
      spread_gains(problem, problem.gains + row * problem.gain_count, column, column_gains, tile);
    }
    tile.half_group_bytes = kGroupSize / 2 * value_bytes(problem);
    const int half_bytes = tile.group_count() * tile.half_group_bytes;
    tile.next_values[kFirstStage] = reinterpret_cast<uintptr_t>(values) + 2 * half_bytes;
    tile.next_values[kSecondStage] = tile.next_values[kFirstStage] + half_bytes;
    const bool whole = tile.size % kGroupSize == 0;
    const int bytes = code_bytes(problem, tile.size);
    if (encode) {
      on_values(problem, tile, values);
      on_codes(problem, tile, whole ? codes : padded);
      for (int block = 0; block < tile.block_count(); ++block) {
        store_scale(problem, first_block + block, tile.scales[block]);
      }
      if (whole) continue;
      padded[bytes - 1] &= 0xff >> (8 * bytes - tile.size * problem.format.bits);
      std::memcpy(codes, padded, bytes);
    } else {
      if (!whole) std::memcpy(padded, codes, bytes);
      for (int block = 0; block < tile.block_count(); ++block) {
        // Stored scales are the only source of NaNs that bfloat16_bits could not take.
        const float scale = load_scale(problem, first_block + block);
        tile.scales[block] = scale == scale ? scale : __builtin_nanf("");
      }
      on_codes(problem, tile, whole ? codes : padded);
      on_values(problem, tile, values);
    }
  }
  return true;
}
