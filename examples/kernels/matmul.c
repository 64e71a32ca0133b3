/* c = a b, for square row-major matrices of any size.
 *
 *   for each block of b: BLOCK_K rows by BLOCK_N columns, copied into panels if PACK is set
 *     for each tile of c: ROWS rows by VECTORS vectors of LANES floats, held in registers
 *       for k, UNROLL steps at a time
 */
#include <string.h>

#define COLUMNS (VECTORS * LANES)
#define PRAGMA(text) _Pragma(#text)
#define UNROLLED(times) PRAGMA(GCC unroll times)

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

static int min(int a, int b) { return a < b ? a : b; }

static void add_tile(float *c, const float *a, const float *b, int n, int b_stride, int depth) {
  vector sums[ROWS][VECTORS];
  UNROLLED(ROWS) for (int i = 0; i < ROWS; i++)
    UNROLLED(VECTORS) for (int j = 0; j < VECTORS; j++) sums[i][j] = ((vector *)(c + i * n))[j];
  UNROLLED(UNROLL) for (int k = 0; k < depth; k++)
    UNROLLED(ROWS) for (int i = 0; i < ROWS; i++)
      UNROLLED(VECTORS) for (int j = 0; j < VECTORS; j++)
        sums[i][j] += a[i * n + k] * ((const vector *)(b + k * b_stride))[j];
  UNROLLED(ROWS) for (int i = 0; i < ROWS; i++)
    UNROLLED(VECTORS) for (int j = 0; j < VECTORS; j++) ((vector *)(c + i * n))[j] = sums[i][j];
}

static void add_edge(float *restrict c, const float *a, const float *b, int n, int rows,
                     int columns, int depth) {
  for (int i = 0; i < rows; i++)
    for (int k = 0; k < depth; k++)
      for (int j = 0; j < columns; j++) c[i * n + j] += a[i * n + k] * b[k * n + j];
}

void matmul(float *c, const float *a, const float *b, int n) {
  float panels[PACK ? BLOCK_K * BLOCK_N : 1] __attribute__((aligned(64)));
  const int block_n = BLOCK_N / COLUMNS * COLUMNS, tiled_rows = n / ROWS * ROWS;
  memset(c, 0, sizeof *c * n * n);
  for (int k = 0; k < n; k += BLOCK_K) {
    for (int j = 0; j < n; j += block_n) {
      const int depth = min(BLOCK_K, n - k), width = min(block_n, n - j);
      const int tiled = width / COLUMNS * COLUMNS;
      const float *block = b + k * n + j;
      for (int t = 0; PACK && t < tiled; t += COLUMNS)
        for (int d = 0; d < depth; d++)
          memcpy(panels + t * depth + d * COLUMNS, block + d * n + t, sizeof *b * COLUMNS);
      for (int i = 0; i < tiled_rows; i += ROWS)
        for (int t = 0; t < tiled; t += COLUMNS)
          add_tile(c + i * n + j + t, a + i * n + k, PACK ? panels + t * depth : block + t, n,
                   PACK ? COLUMNS : n, depth);
      add_edge(c + j + tiled, a + k, block + tiled, n, tiled_rows, width - tiled, depth);
      add_edge(c + tiled_rows * n + j, a + tiled_rows * n + k, block, n, n - tiled_rows, width,
               depth);
    }
  }
}
