// Measuring the gains of rows and columns, and finding those of a thread's elements.
//
// Both kernels count through the gains of all pieces, and pass over those of the other kind. A
// thread block must be kMeasuringWarps warps.

constexpr int kMeasuringWarps = 8;
// A lane loads this many values of its column before it uses any, so that their waits overlap.
constexpr int kBatchRows = 8;
static_assert(kStripeRows % kBatchRows == 0);

// A warp has a row. Unless `ByColumns`, each column has the gain 1.
template <bool ByColumns>
__global__ void __launch_bounds__(kMaxThreads) measure_rows(const Problem problem) {
  const float* values = static_cast<const float*>(problem.values);
  for (int64_t turn = blockIdx.x; turn * kMeasuringWarps < problem.gain_count; turn += gridDim.x) {
    const int64_t index = turn * kMeasuringWarps + threadIdx.x / kWarpSize;
    const Piece piece = *piece_at<&Piece::first_gain>(problem, index);
    const int64_t at = index - piece.first_gain - piece.column_gains;
    if (at < 0 || index >= problem.gain_count || (ByColumns && !piece.column_gains)) continue;
    const Row row(piece, at);
    I most = 0;
    for (int64_t c = row.begin + threadIdx.x % kWarpSize; c < row.end; c += kWarpSize) {
      const I column = ByColumns ? problem.gains[piece.first_gain + c] : kUnitColumn;
      most = greater(most, loudness(size_bits(values[row.origin + c]), column));
    }
    most = across_lanes<false>(most, kWarpSize);
    if (threadIdx.x % kWarpSize == 0) problem.gains[index] = row_code(most);
  }
}

// A lane has a column. Each warp sums one stripe of it, and the first adds those up in order.
template <typename = void>  // So that it is compiled only when it is asked for.
__global__ void __launch_bounds__(kMaxThreads) measure_columns(const Problem problem) {
  __shared__ float stripes[kMeasuringWarps][kWarpSize];
  __shared__ I counts[kMeasuringWarps][kWarpSize];
  const float* values = static_cast<const float*>(problem.values);
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  for (int64_t turn = blockIdx.x; turn * kWarpSize < problem.gain_count; turn += gridDim.x) {
    const int64_t index = turn * kWarpSize + lane;
    const Piece piece = *piece_at<&Piece::first_gain>(problem, index);
    const int64_t column = index - piece.first_gain;
    const int64_t count = column < piece.column_gains ? row_count(piece) : 0;
    const uint8_t* rows = problem.gains + piece.first_gain + piece.column_gains;
    // The lanes may be in different pieces, and all must reach each barrier.
    constexpr int kRoundRows = kMeasuringWarps * kStripeRows;
    const I rounds = across_lanes<false>((count + kRoundRows - 1) / kRoundRows, kWarpSize);
    float total = 0;
    I nonzeros = 0;
    for (int64_t round = 0; round < rounds; ++round) {
      const int64_t first = round * kRoundRows + warp * kStripeRows;
      float sum = 0;
      I found = 0;
      const Stripe stripe(rows, first, count);
      for (int64_t batch = first; batch < stripe.end; batch += kBatchRows) {
        F x[kBatchRows];
#pragma unroll
        for (int i = 0; i < kBatchRows; ++i) {
          const Row row(piece, batch + i);
          const bool exists = (column >= row.begin) & (column < row.end);
          x[i] = exists ? values[row.origin + column] : 0.0f;
        }
#pragma unroll
        for (int i = 0; i < kBatchRows; ++i) {
          const I size = size_bits(x[i]);
          if (size) sum += as_float(size) * stripe.weight(rows[batch + i]), ++found;
        }
      }
      stripes[warp][lane] = sum, counts[warp][lane] = found;
      __syncthreads();
      for (int each = 0; warp == 0 && each < kMeasuringWarps; ++each) {
        total += stripes[each][lane], nonzeros += counts[each][lane];
      }
      __syncthreads();
    }
    if (warp == 0 && count) problem.gains[index] = column_code(total, nonzeros);
  }
}

// Of a thread's values, which lie in one block. Between pieces they are 0.
template <int Share, bool Plain>
ZPP_INLINE void find_gains(const Problem& problem, const Place<Share, Plain>& own,
                           F (&gains)[Share]) {
  const int64_t first = own.column;
  const Piece piece = *piece_at<&Piece::start>(problem, first);
  const int64_t rest = first < piece.start ? 0 : piece.start + piece.size - first;
  const int64_t place = first - piece.start + piece.first_column;
  int64_t row = place / piece.columns, column = place % piece.columns;
  const uint8_t* codes = problem.gains + own.row * problem.gain_count + piece.first_gain;
#pragma unroll
  for (int i = 0; i < Share; ++i) {
    gains[i] = i < rest ? row_gain(codes[piece.column_gains + row]) : 0.0f;
    if (i < rest && piece.column_gains) gains[i] *= column_gain(codes[column]);
    if (++column == piece.columns) column = 0, ++row;
  }
}
