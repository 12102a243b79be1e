// GGML's block types, which `kernels/blocks.py` defines, and where a panel keeps their parts.
//
// A block of a panel has its columns' scales, their offsets, each group's scale factors and each group's offset
// factors, as far as the type has those. Its codes follow in runs of 32 inputs, as [run][word][column].
#pragma once
#include <array>

#include "vectors.h"

constexpr int kPanel = 2 * kLanes;
constexpr int kRunInputs = 32, kRunSteps = kRunInputs / 4;  // in a step, each lane has the codes of four inputs

// What is added to a level that needs a whole byte: x86 multiplies unsigned weights, and Arm signed ones.
#if defined(LOCKSTEP_BYTE_OFFSET)
constexpr int kByteZero = LOCKSTEP_BYTE_OFFSET;
#else
constexpr int kByteZero = 128;
#endif

using LevelTable = std::array<uint8_t, 16>;

constexpr LevelTable level_table(std::array<int, 16> levels, int zero) {
  LevelTable table;
  for (int i = 0; i < 16; i++) table[i] = levels[i] + zero;
  return table;
}

enum class BlockType {
  Q4_0 = 2,
  Q4_1,
  Q5_0 = 6,
  Q5_1,
  Q8_0,
  Q4_K = 12,
  Q5_K,
  Q6_K,
  IQ4_NL = 20,
  IQ4_XS = 23,
  MXFP4 = 39
};

struct BlockForm {
  BlockType type;
  int size, file_bytes, bits;
  int zero = 0;  // a level is multiplied with this added
  bool offsets = false;
  int group = 32;
  int table_bits = 0;  // of the table's entries, if codes stand for those
  LevelTable table = {};
  int scale_bytes = 2;

  constexpr int level_bits() const { return table_bits ? table_bits : bits; }
  constexpr int factors() const { return size > group ? size / group : 0; }

  // Within a block of a panel.
  constexpr int offsets_at() const { return kPanel * scale_bytes; }
  constexpr int scale_factors_at() const { return offsets_at() + kPanel * 2 * offsets; }
  constexpr int offset_factors_at() const { return scale_factors_at() + kPanel * factors(); }
  constexpr int codes_at() const { return offset_factors_at() + kPanel * factors() * offsets; }
  constexpr int run_bytes() const { return kPanel * kRunInputs * bits / 8; }
  constexpr int packed_bytes() const { return codes_at() + size / kRunInputs * run_bytes(); }
};

constexpr LevelTable kFp4Table = level_table({0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, 16);
constexpr LevelTable kIq4Table =
    level_table({-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, kByteZero);

constexpr BlockForm kBlockForms[] = {{BlockType::Q4_0, 32, 18, 4, 8},
                                     {BlockType::Q4_1, 32, 20, 4, 0, true},
                                     {BlockType::Q5_0, 32, 22, 5, 16},
                                     {BlockType::Q5_1, 32, 24, 5, 0, true},
                                     {BlockType::Q8_0, 32, 34, 8, kByteZero},
                                     {BlockType::Q4_K, 256, 144, 4, 0, true},
                                     {BlockType::Q5_K, 256, 176, 5, 0, true},
                                     {BlockType::Q6_K, 256, 210, 6, 32, false, 16},
                                     {BlockType::IQ4_NL, 32, 18, 4, kByteZero, false, 32, 8, kIq4Table},
                                     {BlockType::IQ4_XS, 256, 136, 4, kByteZero, false, 32, 8, kIq4Table},
                                     {BlockType::MXFP4, 32, 17, 4, 16, false, 32, 5, kFp4Table, 1}};

// `make<Form>()` for each form, in their order.
template <class Make>
constexpr auto for_each_form(Make make) {
  return [&]<int... Form>(std::integer_sequence<int, Form...>) {
    return std::array{make.template operator()<Form>()...};
  }(std::make_integer_sequence<int, std::size(kBlockForms)>());
}

// Some bits of a code, and where each byte of one of the run's words keeps them.
struct Piece {
  int word, bit, width;
};

// A step's pieces, lowest first. As many steps as possible are one piece at the bottom of a word, which a mask unpacks.
constexpr std::array<Piece, 3> pieces_of(int bits, int step) {
  if (bits == 4) return {{{step / 2, step % 2 * 4, 4}}};
  if (bits == 5 && step == 5) return {{{0, 5, 3}, {3, 5, 2}}};
  if (bits == 5 && step == 6) return {{{1, 5, 3}, {4, 5, 2}}};
  if (bits == 5 && step == 7) return {{{2, 5, 3}, {3, 7, 1}, {4, 7, 1}}};
  if (bits != 6) return {{{step, 0, bits}}};
  const int first = step / 4 * 3;
  if (step % 4 < 3) return {{{first + step % 4, 0, 6}}};
  return {{{first, 6, 2}, {first + 1, 6, 2}, {first + 2, 6, 2}}};
}

template <int Bits>
constexpr auto kPieces = [] {
  std::array<std::array<Piece, 3>, kRunSteps> pieces;
  for (int step = 0; step < kRunSteps; step++) pieces[step] = pieces_of(Bits, step);
  return pieces;
}();

constexpr uint32_t in_each_byte(int width, int bit) { return 0x01010101u * ((1 << width) - 1) << bit; }

// Reads one of a panel's two vectors of columns, `v`.
template <int Form>
struct PanelBlock {
  static constexpr BlockForm kForm = kBlockForms[Form];

  // A byte for each level, with `zero` added.
  static INLINE Ints levels(const uint8_t* run, int step, int v) {
    Words codes = {};
    int done = 0;
    UNROLL for (int i = 0; i < 3; i++) {
      const Piece piece = kPieces<kForm.bits>[step][i];
      if (!piece.width) break;
      const Words word = load<Words>(run + (2 * piece.word + v) * sizeof(Words));
      codes |= word >> (piece.bit - done) & in_each_byte(piece.width, done);
      done += piece.width;
    }
    return kForm.table_bits ? look_up(kForm.table.data(), Ints(codes)) : Ints(codes);
  }

  static INLINE Vec scales(const uint8_t* block, int v) {
    if constexpr (kForm.scale_bytes == 2) return from_half(load<Shorts>(block + v * sizeof(Shorts)));
    const Ints exponents = bytes_to_ints(block + v * kLanes) & 255;
    return Vec(exponents < 2 ? (exponents + 1) << 21 : (exponents - 1) << 23);
  }

  static INLINE Vec offsets(const uint8_t* block, int v) {
    return from_half(load<Shorts>(block + kForm.offsets_at() + v * sizeof(Shorts)));
  }

  static INLINE Vec group_scales(const uint8_t* block, int group, int v) {
    return times_factors(scales(block, v), block + kForm.scale_factors_at(), group, v);
  }

  static INLINE Vec group_offsets(const uint8_t* block, int group, int v) {
    return times_factors(offsets(block, v), block + kForm.offset_factors_at(), group, v);
  }

 private:
  static INLINE Vec times_factors(Vec of_block, const uint8_t* factors, int group, int v) {
    if constexpr (!kForm.factors()) return of_block;
    return of_block * __builtin_convertvector(bytes_to_ints(factors + group * kPanel + v * kLanes), Vec);
  }
};
