// Measuring the gains of rows and columns, and spreading them over a tile.
//
// These loops are plain, because every instruction set's compiler turns them into vectors: they
// work element by element, or take the largest of integers.

// With no `columns`, each column has the gain 1.
inline void measure_rows(const Piece& piece, const float* values, const uint8_t* columns,
                         uint8_t* rows) {
  for (int64_t at = 0, count = row_count(piece); at < count; ++at) {
    const Row row(piece, at);
    int32_t most = 0;
    if (columns) {
      for (int64_t c = row.begin; c < row.end; ++c) {
        const int32_t own = loudness(size_bits(values[row.origin + c]), columns[c]);
        most = own > most ? own : most;
      }
    } else {
      for (int64_t c = row.begin; c < row.end; ++c) {
        const int32_t own = size_bits(values[row.origin + c]);
        most = own > most ? own : most;
      }
      most = loudness(most, kUnitColumn);
    }
    rows[at] = row_code(most);
  }
}

inline void measure_columns(const Piece& piece, const float* values, const uint8_t* rows,
                            uint8_t* columns) {
  constexpr int64_t kBand = 1024;  // Columns whose sums stay in the first-level cache.
  const int64_t count = row_count(piece);
  for (int64_t left = 0; left < piece.columns; left += kBand) {
    const int64_t width = piece.columns - left < kBand ? piece.columns - left : kBand;
    float total[kBand], sum[kBand];
    int32_t nonzeros[kBand];
    for (int64_t c = 0; c < width; ++c) total[c] = sum[c] = nonzeros[c] = 0;
    for (int64_t first = 0; first < count; first += kStripeRows) {
      const Stripe stripe(rows, first, count);
      for (int64_t at = first; at < stripe.end; ++at) {
        if (!rows[at]) continue;
        const Row row(piece, at);
        const float weight = stripe.weight(rows[at]);
        const int64_t end = row.end - left < width ? row.end - left : width;
        for (int64_t c = row.begin > left ? row.begin - left : 0; c < end; ++c) {
          const int32_t size = size_bits(values[row.origin + left + c]);
          sum[c] += bit_cast<float>(size) * weight;
          nonzeros[c] += size != 0;
        }
      }
      for (int64_t c = 0; c < width; ++c) total[c] += sum[c], sum[c] = 0;
    }
    for (int64_t c = 0; c < width; ++c) columns[left + c] = column_code(total[c], nonzeros[c]);
  }
}

inline void measure(const Problem& problem, const Piece& piece) {
  const float* values = static_cast<const float*>(problem.values);
  uint8_t *columns = problem.gains + piece.first_gain, *rows = columns + piece.column_gains;
  measure_rows(piece, values, nullptr, rows);
  if (piece.column_gains == 0) return;
  measure_columns(piece, values, rows, columns);
  measure_rows(piece, values, columns, rows);
}

// The gain of each element of the tile that starts at value `first` of its row. Between pieces it
// is 0.
inline void spread_gains(const Problem& problem, const uint8_t* codes, int64_t first, Tile& tile) {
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
      const float gain = row_gain(*row);
      float* __restrict run = gains + (at - first);
      if (piece.column_gains) {
        for (int64_t i = 0; i < count; ++i) run[i] = gain * column_gain(columns[column + i]);
      } else {
        for (int64_t i = 0; i < count; ++i) run[i] = gain;
      }
      at += count;
    }
  }
  for (; at < last; ++at) gains[at - first] = 0;
}
