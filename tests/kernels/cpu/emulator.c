/* The x86 intrinsics that the kernels name, in plain C.
 *
 * Each takes a pointer to its result, the result's size in bytes, and pointers to its operands.
 * A use of AMX that would fault on the hardware aborts.
 */
#include <assert.h>
#include <stdint.h>
#include <string.h>

static float flushed(uint32_t bits) {
  float x;
  if ((bits & 0x7F800000) == 0) bits &= 0x80000000;
  memcpy(&x, &bits, 4);
  return x;
}

static float widened(uint16_t bfloat) { return flushed((uint32_t)bfloat << 16); }

static uint16_t narrowed(uint32_t bits) {
  if ((bits & 0x7FFFFFFF) > 0x7F800000) return bits >> 16 | 0x40;
  if ((bits & 0x7F800000) == 0) return bits >> 16 & 0x8000;
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static uint32_t add_bytes(uint32_t sum, const uint8_t *a, const int8_t *b) {
  return sum + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}

static float add_bfloats(float sum, const uint16_t *a, const uint16_t *b) {
  return sum + widened(a[1]) * widened(b[1]) + widened(a[0]) * widened(b[0]);
}

void emulated_vpdpbusd(uint32_t *out, int bytes, const uint32_t *sums, const uint8_t *a, const int8_t *b) {
  for (int i = 0; i < bytes / 4; i++) out[i] = add_bytes(sums[i], a + 4 * i, b + 4 * i);
}

void emulated_pmaddubs(int16_t *out, int bytes, const uint8_t *a, const int8_t *b) {
  for (int i = 0; i < bytes / 2; i++) {
    int sum = a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1];
    out[i] = sum > INT16_MAX ? INT16_MAX : sum < INT16_MIN ? INT16_MIN : sum;
  }
}

void emulated_pmaddw(uint32_t *out, int bytes, const int16_t *a, const int16_t *b) {
  for (int i = 0; i < bytes / 4; i++) out[i] = (uint32_t)(a[2 * i] * b[2 * i]) + a[2 * i + 1] * b[2 * i + 1];
}

void emulated_dpbf16ps(float *out, int bytes, const float *sums, const uint16_t *a, const uint16_t *b) {
  for (int i = 0; i < bytes / 4; i++) out[i] = add_bfloats(sums[i], a + 2 * i, b + 2 * i);
}

void emulated_cvtne2ps2bf16(uint16_t *out, int bytes, const uint32_t *high, const uint32_t *low) {
  for (int i = 0, half = bytes / 4; i < half; i++) out[i] = narrowed(low[i]), out[half + i] = narrowed(high[i]);
}

void emulated_permvar(uint16_t *out, int bytes, const uint16_t *table, const uint16_t *indices) {
  for (int i = 0; i < bytes / 2; i++) out[i] = table[indices[i] % (bytes / 2)];
}

void emulated_permvar_si(uint32_t *out, int bytes, const uint32_t *table, const uint32_t *indices) {
  for (int i = 0; i < bytes / 4; i++) out[i] = table[indices[i] % (bytes / 4)];
}

void emulated_pshuf(uint8_t *out, int bytes, const uint8_t *tables, const int8_t *indices) {
  for (int i = 0; i < bytes; i++) out[i] = indices[i] < 0 ? 0 : tables[i / 16 * 16 + indices[i] % 16];
}

/* AMX. Only configurations of all eight tiles, in whole words, are emulated. */

typedef union {
  uint8_t bytes[64];
  int8_t signed_bytes[64];
  uint16_t bfloats[32];
  uint32_t words[16];
  float floats[16];
} Row;

static _Thread_local Row tiles[8][16];
static _Thread_local int configured;
static _Thread_local struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} shapes;

/* What all threads have done, for tests that count it. */
_Atomic int64_t tile_products, tile_bytes_loaded, tile_bytes_stored;

static Row *tile(const uint8_t *number) {
  assert(configured && *number < 8);
  return tiles[*number];
}

void emulated_ldtilecfg(void *out, int bytes, const uint8_t **config) {
  static const uint8_t header[16] = {1};
  assert(!configured && memcmp(*config, header, 16) == 0);
  memcpy(&shapes, *config, 64);
  for (int i = 0; i < 16; i++) {
    int rows = shapes.rows[i], row_bytes = shapes.row_bytes[i];
    assert(i < 8 ? rows && rows <= 16 && row_bytes && row_bytes <= 64 && row_bytes % 4 == 0 : !rows && !row_bytes);
  }
  memset(tiles, 0, sizeof tiles);
  configured = 1;
}

void emulated_tilerelease(void *out, int bytes) { configured = 0; }

void emulated_tilezero(void *out, int bytes, const uint8_t *number) { memset(tile(number), 0, sizeof tiles[0]); }

void emulated_tileloadd64(void *out, int bytes, const uint8_t *number, const char **base, const int64_t *stride) {
  Row *target = tile(number);
  int rows = shapes.rows[*number], row_bytes = shapes.row_bytes[*number];
  for (int row = 0; row < rows; row++) memcpy(target + row, *base + row * *stride, row_bytes);
  tile_bytes_loaded += rows * row_bytes;
}

void emulated_tilestored64(void *out, int bytes, const uint8_t *number, char **base, const int64_t *stride) {
  const Row *source = tile(number);
  int rows = shapes.rows[*number], row_bytes = shapes.row_bytes[*number];
  for (int row = 0; row < rows; row++) memcpy(*base + row * *stride, source + row, row_bytes);
  tile_bytes_stored += rows * row_bytes;
}

#define FOR_EACH_WORD_PAIR                                                                     \
  Row *c = tile(sums), *a = tile(left), *b = tile(right);                                      \
  const int height = shapes.rows[*sums], depth = shapes.rows[*right];                          \
  assert(*sums != *left && *sums != *right && *left != *right);                                \
  assert(shapes.rows[*left] == height && shapes.row_bytes[*left] == 4 * depth);                \
  assert(shapes.row_bytes[*sums] == 64 && shapes.row_bytes[*right] == 64);                     \
  tile_products++;                                                                             \
  for (int m = 0; m < height; m++)                                                             \
    for (int k = 0; k < depth; k++)                                                            \
      for (int n = 0; n < 16; n++)

void emulated_tdpbusd(void *out, int bytes, const uint8_t *sums, const uint8_t *left, const uint8_t *right) {
  FOR_EACH_WORD_PAIR c[m].words[n] = add_bytes(c[m].words[n], a[m].bytes + 4 * k, b[k].signed_bytes + 4 * n);
}

void emulated_tdpbsud(void *out, int bytes, const uint8_t *sums, const uint8_t *left, const uint8_t *right) {
  FOR_EACH_WORD_PAIR c[m].words[n] = add_bytes(c[m].words[n], b[k].bytes + 4 * n, a[m].signed_bytes + 4 * k);
}

void emulated_tdpbssd(void *out, int bytes, const uint8_t *sums, const uint8_t *left, const uint8_t *right) {
  FOR_EACH_WORD_PAIR
  for (int i = 0; i < 4; i++) c[m].words[n] += a[m].signed_bytes[4 * k + i] * b[k].signed_bytes[4 * n + i];
}

void emulated_tdpbf16ps(void *out, int bytes, const uint8_t *sums, const uint8_t *left, const uint8_t *right) {
  FOR_EACH_WORD_PAIR c[m].floats[n] = add_bfloats(c[m].floats[n], a[m].bfloats + 2 * k, b[k].bfloats + 2 * n);
}
