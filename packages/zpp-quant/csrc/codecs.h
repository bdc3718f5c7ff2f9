// The arithmetic of each family of formats, written once for every back end.
//
// Note [Lanes]
// A back end includes this inside its own namespace, after it has defined F, I, U and W: lanes of
// float, int32, uint32 and at least int16. They are vectors on a CPU and scalars on a GPU. It also
// defines the primitives on them; cuda/kernels.cuh has the shortest list.
//
// `nearest` and `stochastic` take a value over its block's scale, and return a code in the low bits
// of a lane. `level` takes a code in the high bits, whatever lies below it.

constexpr float kTailGain = 0x1.6a09e6p-3f;
constexpr float kInverseTailGain = 0x1.6a09e6p+2f;
constexpr int32_t kSignBit = INT32_MIN;
constexpr int32_t kInfinityBits = 0x7f800000;

ZPP_INLINE I lesser(I a, I b) { return a < b ? a : b; }
ZPP_INLINE I greater(I a, I b) { return a > b ? a : b; }
ZPP_INLINE I shift_left(I x, int count) { return as_signed(as_unsigned(x) << count); }
ZPP_INLINE I shift_right(I x, int count) { return as_signed(as_unsigned(x) >> count); }

// As integers, magnitudes keep their order, with NaN above infinity.
ZPP_INLINE I magnitude_bits(F x) { return as_int(x) & ~kSignBit; }

// Only the high 16 bits of the result are well mixed.
template <typename Word>
ZPP_INLINE Word scramble_high(Word x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  return (x ^ (x >> 13)) * 0xc2b2ae35u;
}

template <typename Word>
ZPP_INLINE Word scramble(Word x) {
  x = scramble_high(x);
  return x ^ (x >> 16);
}

template <typename Word>
ZPP_INLINE Word keyed_hash(uint64_t key, Word counter) {
  return scramble(scramble(counter ^ static_cast<uint32_t>(key)) ^
                  static_cast<uint32_t>(key >> 32));
}

// The signs of a group's second rotation, from those of its first.
ZPP_INLINE uint32_t next_signs(uint32_t word) { return scramble(word + 0x9e3779b9u); }

ZPP_INLINE uint32_t noise_word(uint64_t key, int64_t group) {
  return keyed_hash(key, static_cast<uint32_t>(group)) + static_cast<uint32_t>(group >> 32);
}

// 16 random bits for the element at `position` in the group that has this word.
ZPP_INLINE I noise(uint32_t word, I position) {
  return as_signed(scramble_high(word + as_unsigned(position) * 0x9e3779b9u) >> 16);
}

ZPP_INLINE I round_with_noise(F steps, I noise) {
  return (round_to_int(steps * 0x1p16f) + noise) >> 16;
}

ZPP_INLINE F without_noise(F level, I noise) {
  return level + multiply_add(to_float(noise), splat(-0x1p-16f), splat(65535 * 0x1p-17f));
}

ZPP_INLINE F over_gain(F x, F gain) { return gain == 0 ? splat(0.0f) : x / gain; }

// A short scale is rounded up to a bf16.
ZPP_INLINE F block_scale(I peak, float top, bool is_short) {
  const F scale = as_float(lesser(peak, splat(0x7f7ffff8))) / top;
  I normal = greater(as_int(scale), splat(0x00800000));
  if (is_short) normal = (normal + 0xffff) & ~0xffff;
  return as_float(peak < kInfinityBits ? normal : splat(0x7fc00000));
}

template <int Bits>
struct Integer {
  static constexpr int kBits = Bits;
  static constexpr bool kHasTables = false;
  static constexpr bool kFitsScale = false;
  static constexpr int32_t kMask = (1 << Bits) - 1;

  ZPP_INLINE explicit Integer(const Format&) {}
  ZPP_INLINE I nearest(F x) const { return round_to_int(x) & kMask; }
  ZPP_INLINE I stochastic(F x, I noise) const {
    const I top = splat(kMask / 2);
    return greater(lesser(round_with_noise(x, noise), top), -top) & kMask;
  }
  ZPP_INLINE F level(I code) const { return to_float(code >> (32 - Bits)); }
};

template <int Bits>
struct Float {
  static constexpr int kBits = Bits;
  static constexpr bool kHasTables = false;
  static constexpr bool kFitsScale = false;
  int dropped_bits;  // Those of an fp32 mantissa that the format lacks.
  I smallest_normal;
  I top_code;
  I rounder_offset;  // These two are explained at `nearest`.
  U gatherer;

  ZPP_INLINE explicit Float(const Format& format)
      : dropped_bits(23 - format.mantissa_bits),
        smallest_normal(as_int(splat(format.smallest_normal))),
        top_code(splat(format.top_code)),
        gatherer(as_unsigned(splat((1 << (32 - Bits)) + (1 << (32 - Bits - dropped_bits))))) {
    const I bias = (smallest_normal + (dropped_bits << 23)) >> dropped_bits;
    rounder_offset = (dropped_bits << 23) + (-bias & ((1 << Bits) - 1));
  }

  // The power of two at or below x. Subnormals have the spacing of the smallest normals.
  ZPP_INLINE I binade(F x) const { return greater(as_int(x) & kInfinityBits, smallest_normal); }
  ZPP_INLINE I codes_before(I binade) const { return (binade - smallest_normal) >> dropped_bits; }

  // `code` has a magnitude in its high bits, under a sign bit of 0.
  ZPP_INLINE static I with_sign(I code, F x) {
    return shift_right(code | (as_int(x) & kSignBit), 32 - Bits);
  }

  // The rounder is a number whose last bit is worth one step between levels. So adding it rounds
  // |x|, and leaves the count of steps in the low bits of the sum. The code is that count, plus the
  // sum's exponent above the code's mantissa, less a bias. The rounder's own low bits subtract the
  // bias, modulo 2^Bits, and a product with the gatherer adds the two fields in the high bits.
  ZPP_INLINE I nearest(F x) const {
    const F rounder = as_float(binade(x) + rounder_offset);
    const U sum = as_unsigned(as_int(as_float(magnitude_bits(x)) + rounder));
    return with_sign(as_signed(sum * gatherer), x);
  }
  ZPP_INLINE I stochastic(F x, I noise) const {
    const I power = binade(x);
    const F steps_per_unit = as_float(((254 << 23) - power) + ((23 - dropped_bits) << 23));
    const I steps = round_with_noise(as_float(magnitude_bits(x)) * steps_per_unit, noise);
    return with_sign(lesser(codes_before(power) + steps, top_code) << (32 - Bits), x);
  }
  ZPP_INLINE F level(I code) const {
    constexpr int32_t kMagnitudeMask = INT32_MAX >> (32 - Bits) << (32 - Bits);
    const I magnitude = code & kMagnitudeMask;
    const I fields = magnitude >> (32 - Bits - dropped_bits);
    const F normal = as_float(fields + (smallest_normal - (1 << 23)));
    // Without its implicit 1 a subnormal is this, which for any normal number is too large.
    const F subnormal = multiply_add(normal, splat(2.0f), -as_float(smallest_normal));
    I bits = lesser(as_int(normal), as_int(subnormal));
    // Only the 8-bit formats keep codes for infinity and NaN.
    if constexpr (Bits == 8) bits |= magnitude > (top_code << 24) ? splat(kInfinityBits) : splat(0);
    return as_float(bits | (code & kSignBit));
  }
};

template <int Bits>
struct Table {
  static constexpr int kBits = Bits;
  static constexpr bool kHasTables = true;
  static constexpr bool kFitsScale = false;
  const Format& format;

  ZPP_INLINE explicit Table(const Format& format) : format(format) {}
  // How many of 15 thresholds lie below x, by a binary search.
  ZPP_INLINE I nearest(F x) const {
    static_assert(Bits == 4);
    const float* tree = format.thresholds;
    const auto is_upper = x > tree[1];
    const F middle = is_upper ? splat(tree[3]) : splat(tree[2]);
    const I quarter = (is_upper ? splat(2) : splat(0)) + one_if(x > middle);
    const I eighth = quarter + quarter + one_if(x > lookup<4>(tree + 4, quarter));
    return eighth + eighth + one_if(x > lookup<8>(tree + 8, eighth));
  }
  // Here the thresholds are the inner levels themselves, and then infinity.
  ZPP_INLINE I stochastic(F x, I noise) const {
    const I below = nearest(x);
    const F low = lookup<1 << Bits>(format.levels, below);
    const F gap = lookup<1 << Bits>(format.levels, below + 1) - low;
    return below + one_if(x > low + to_float(noise) * 0x1p-16f * gap);
  }
  ZPP_INLINE F level(I code) const {
    return lookup<1 << Bits>(format.levels, shift_right(code, 32 - Bits));
  }
};

// It works on whole numbers of 10 bits and a sign. So every order of summation gives the same
// bytes, and a CPU handles twice as many at a time.
template <int Bits>
struct Gaussian {
  static constexpr int kBits = Bits;
  static constexpr bool kHasTables = true;
  static constexpr bool kFitsScale = true;
  static constexpr int kMagnitudes = 1 << (Bits - 1);
  static constexpr float kLevelUnit = 512;
  using Limits = W[kMagnitudes];
  const Format& format;
  W levels[kMagnitudes];

  ZPP_INLINE explicit Gaussian(const Format& format) : format(format) {
    for (int i = 0; i < kMagnitudes; ++i) {
      levels[i] = splat_word(static_cast<int32_t>(format.levels[i] * kLevelUnit));
    }
  }
  // The largest whole number that is nearer to level i than to the next.
  ZPP_INLINE I limit(int i, I energy, I count) const {
    const F square = to_float(energy) / to_float(greater(count, splat(1))) * format.thresholds[i];
    return truncate(square_root(to_float(truncate(square))));
  }
  ZPP_INLINE W nearest(W x, const Limits& limits, I& overlap) const {
    const W magnitude = x < 0 ? -x : x;
    W code = x < 0 ? splat_word(kMagnitudes) : W{}, level = levels[0];
    for (int i = 1; i < kMagnitudes; ++i) {
      code += one_if(magnitude > limits[i - 1]);
      level = magnitude > limits[i - 1] ? levels[i] : level;
    }
    overlap += dot(magnitude, level);
    return code;
  }
  ZPP_INLINE static F unbiased_scale(F scale, I energy, I overlap) {
    const F ratio = to_float(energy) / to_float(greater(overlap, splat(1))) * kLevelUnit;
    const I finite = lesser(as_int(scale * ratio), splat(kInfinityBits - 1));
    return as_float(as_int(scale) < kInfinityBits ? finite : as_int(scale));
  }
  ZPP_INLINE F level(I code) const {
    return lookup<1 << Bits>(format.levels, shift_right(code, 32 - Bits));
  }
};

// Action<Codec>::get() for the codec of `format`, or null if there is none.
template <template <typename> typename Action>
auto for_codec(const Format& format) -> decltype(Action<Integer<8>>::get()) {
#define ZPP_CODEC(Codec, Bits) \
  if (format.family == Family::k##Codec && format.bits == Bits) return Action<Codec<Bits>>::get()
  ZPP_CODEC(Integer, 8);
  ZPP_CODEC(Integer, 4);
  ZPP_CODEC(Float, 12);
  ZPP_CODEC(Float, 8);
  ZPP_CODEC(Float, 6);
  ZPP_CODEC(Float, 4);
  ZPP_CODEC(Table, 4);
  ZPP_CODEC(Gaussian, 3);
  ZPP_CODEC(Gaussian, 2);
  ZPP_CODEC(Gaussian, 1);
#undef ZPP_CODEC
  return {};
}
