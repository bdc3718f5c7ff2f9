// Measuring the gains of rows and columns, and spreading them over a tile.
//
// The loops that measure are plain, because every instruction set's compiler turns them into
// vectors: they work element by element, or take the largest of integers. The special cases of
// size_bits and loudness are left until after each loop, where they cost nothing.

inline int32_t magnitude_bits(float x) { return bit_cast<int32_t>(x) & INT32_MAX; }

// The code of a row, if each column has the gain 1. A NaN gets the largest code, as infinity does.
inline uint8_t measure_row(const Row& row, const float* values) {
  int32_t most = 0;
  for (int64_t c = row.begin; c < row.end; ++c) {
    const int32_t own = magnitude_bits(values[row.origin + c]);
    most = own > most ? own : most;
  }
  return row_code(loudness(most, kUnitColumn));
}

// The code of a row that is not all zeros, over the gains of its `columns`. The row's zeros need no
// test: their loudness would give the code 1, which is the least that such a row can have.
inline uint8_t measure_row(const Row& row, const float* values, const uint8_t* columns) {
  int32_t most = 0;
  for (int64_t c = row.begin; c < row.end; ++c) {
    const int32_t own = nonzero_loudness(magnitude_bits(values[row.origin + c]), columns[c]);
    most = own > most ? own : most;
  }
  return row_code(most);
}

// The sums of the sizes in the columns from `left` on, as many as stay in the first-level cache.
class Band {
 public:
  static constexpr int64_t kMaxWidth = 2048;

  Band(const Piece& piece, const float* values, int64_t left)
      : piece_(piece),
        values_(values),
        left_(left),
        width_(piece.columns - left < kMaxWidth ? piece.columns - left : kMaxWidth) {
    for (int64_t c = 0; c < width_; ++c) totals_[c] = sums_[c] = nonzeros_[c] = 0;
  }

  // The stripe that begins at row `first`. `rows` has the codes of the piece's rows.
  void add_stripe(const uint8_t* rows, int64_t first) {
    const Stripe stripe(rows, first, row_count(piece_));
    for (int64_t at = first; at < stripe.end; ++at) {
      if (!rows[at]) continue;
      const int64_t last = at + kBatchRows - 1;
      if (last < stripe.end && Row(piece_, at).begin == 0 &&
          Row(piece_, last).end == piece_.columns) {
        add_rows<kBatchRows>(stripe, rows, at);
        at = last;
      } else {
        add_rows<1>(stripe, rows, at);
      }
    }
    for (int64_t c = 0; c < width_; ++c) totals_[c] += sums_[c], sums_[c] = 0;
  }

  void write_codes(uint8_t* __restrict columns) const {
    for (int64_t c = 0; c < width_; ++c) {
      columns[left_ + c] = column_code(bit_cast<float>(size_bits(totals_[c])), nonzeros_[c]);
    }
  }

 private:
  // Whole rows are added this many at a time, so that fewer sums are loaded and stored.
  static constexpr int kBatchRows = 4;

  template <int Count>
  ZPP_INLINE void add_rows(const Stripe& stripe, const uint8_t* rows, int64_t at) {
    float weights[Count];
    for (int k = 0; k < Count; ++k) weights[k] = rows[at + k] ? stripe.weight(rows[at + k]) : 0;
    const Row row(piece_, at);
    const int64_t end = row.end - left_ < width_ ? row.end - left_ : width_;
    for (int64_t c = row.begin > left_ ? row.begin - left_ : 0; c < end; ++c) {
      float sum = sums_[c];
      int32_t nonzeros = nonzeros_[c];
      ZPP_UNROLL for (int k = 0; k < Count; ++k) {
        const int32_t size = magnitude_bits(values_[row.origin + k * piece_.columns + left_ + c]);
        sum += bit_cast<float>(size) * weights[k];
        nonzeros += size > 0;
      }
      sums_[c] = sum, nonzeros_[c] = nonzeros;
    }
  }

  const Piece piece_;
  const float* const values_;
  const int64_t left_, width_;
  alignas(F) float sums_[kMaxWidth], totals_[kMaxWidth];  // Of this stripe, and of those before.
  alignas(F) int32_t nonzeros_[kMaxWidth];
};

inline void measure(const Problem& problem, const Piece& piece) {
  const float* values = static_cast<const float*>(problem.values);
  uint8_t *columns = problem.gains + piece.first_gain, *rows = columns + piece.column_gains;
  const int64_t count = row_count(piece);
  int64_t measured = 0;
  for (int64_t left = 0; left < piece.column_gains; left += Band::kMaxWidth) {
    Band band(piece, values, left);
    for (int64_t first = 0; first < count; first += kStripeRows) {
      // Measuring a stripe's rows only now leaves them in the cache for add_stripe.
      for (; measured < first + kStripeRows && measured < count; ++measured) {
        rows[measured] = measure_row(Row(piece, measured), values);
      }
      band.add_stripe(rows, first);
    }
    band.write_codes(columns);
  }
  for (int64_t at = 0; at < count; ++at) {
    if (piece.column_gains == 0) {
      rows[at] = measure_row(Row(piece, at), values);
    } else if (rows[at]) {
      rows[at] = measure_row(Row(piece, at), values, columns);
    }
  }
}

// The gains of a piece's columns. Every row needs them, so they are decoded once and then kept.
// They have two bits of mantissa, so bf16 holds them exactly.
class ColumnGains {
 public:
  // Those of `count` columns from `first`, out of `all` that have these `codes`. What follows them,
  // up to a whole group, may be read but has no meaning.
  ZPP_INLINE const Bfloat16* get(const uint8_t* codes, int64_t all, int64_t first, int64_t count) {
    if (all > kCapacity) {
      decode(codes + first, count);
      return gains_;
    }
    if (codes != codes_) decode(codes, all);
    return gains_ + first;
  }

 private:
  void decode(const uint8_t* __restrict codes, int64_t count) {
    codes_ = codes;
    for (int64_t c = 0; c < count; ++c) {
      gains_[c].bits = codes[c] ? (codes[c] + kColumnBias) << (21 - 16) : 0;  // See column_gain.
    }
    std::memset(gains_ + count, 0, kGroupSize * sizeof *gains_);
  }

  static constexpr int kCapacity = 2 * kMaxBlockSize;
  const uint8_t* codes_ = nullptr;
  Bfloat16 gains_[kCapacity + kGroupSize];
};

// The gain of each element of the tile that starts at value `first` of its row. Between pieces it
// is 0. Rows are written in whole groups, and what comes next overwrites the part past their end.
inline void spread_gains(const Problem& problem, const uint8_t* codes, int64_t first,
                         ColumnGains& column_gains, Tile& tile) {
  float* __restrict gains = tile.gains;
  const int64_t last = first + tile.size;
  int64_t at = first;
  const Piece* const no_more = problem.pieces + problem.piece_count;
  for (auto* next = piece_at<&Piece::start>(problem, first); next < no_more; ++next) {
    const Piece piece = *next;
    if (piece.start >= last) break;
    for (; at < piece.start; ++at) gains[at - first] = 0;
    const int64_t end = piece.start + piece.size < last ? piece.start + piece.size : last;
    const int64_t place = at - piece.start + piece.first_column;
    const uint8_t* __restrict columns = codes + piece.first_gain;
    const uint8_t* row = columns + piece.column_gains + place / piece.columns;
    for (int64_t column = place % piece.columns; at < end; column = 0, ++row) {
      const int64_t count = piece.columns - column < end - at ? piece.columns - column : end - at;
      const F gain = splat(row_gain(*row));
      float* run = gains + (at - first);
      const Bfloat16* own =
          piece.column_gains ? column_gains.get(columns, piece.columns, column, count) : nullptr;
      for (int64_t start = 0; start < count; start += kGroupSize) {
        ZPP_UNROLL for (int i = 0; i < kGroupSize; i += kLanes) {
          write(run + start + i, own ? gain * load(own + start + i) : gain);
        }
      }
      at += count;
    }
  }
  for (; at < last; ++at) gains[at - first] = 0;
}
