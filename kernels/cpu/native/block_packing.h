// From a GGUF file's blocks to the panels of `blocks.h`, and from those to floats.
#pragma once
#include "weights.h"

// Takes one of the file's blocks apart, into a column of a panel's block and a byte for each code.
template <int Form>
class FileBlock {
 public:
  static INLINE void split(const uint8_t* from, uint8_t* block, int column, uint8_t* codes) {
    using enum BlockType;
    std::memcpy(block + column * kForm.scale_bytes, from + (kType == Q6_K ? 208 : 0), kForm.scale_bytes);
    if constexpr (kForm.offsets) {
      const uint16_t sign = kForm.factors() ? 0x8000 : 0;  // K types subtract theirs
      store(block + kForm.offsets_at() + 2 * column, uint16_t(load<uint16_t>(from + 2) ^ sign));
    }
    UNROLL for (int group = 0; group < kFactors; group++) {
      uint8_t* to = block + group * kPanel + column;
      to[kForm.scale_factors_at()] = factor(from, group, 0);
      if (kForm.offsets) to[kForm.offset_factors_at()] = factor(from, group, 1);
    }
    UNROLL for (int i = 0; i < kForm.size / 16; i++) store(codes + 16 * i, sixteen_codes(from, i));
  }

 private:
  using Sixteen = uint8_t __attribute__((vector_size(16)));
  static constexpr BlockForm kForm = kBlockForms[Form];
  static constexpr int kFactors = kForm.factors();
  static constexpr BlockType kType = kForm.type;

  static INLINE int factor(const uint8_t* from, int group, int of_offset) {
    if (kType == BlockType::Q6_K) return from[192 + group];
    if (kType == BlockType::IQ4_XS)
      return ((from[4 + group / 2] >> group % 2 * 4 & 15) | (load<uint16_t>(from + 2) >> 2 * group & 3) << 4) - 32;
    const uint8_t early = from[4 + 4 * of_offset + group % 4];
    return group < 4 ? early & 63 : (from[8 + group] >> 4 * of_offset & 15) | early >> 6 << 4;
  }

  static INLINE Sixteen sixteen_codes(const uint8_t* from, int i) {
    using enum BlockType;
    auto bits = [=](int at, int bit, int width) {
      const uint8_t mask = (1 << width) - 1;
      return load<Sixteen>(from + at) >> bit & mask;
    };
    const int run = i / 2, half = i % 2, nibbles = kForm.file_bytes - kForm.size / 2;
    if (kType == Q8_0) return bits(2 + 16 * half, 0, 8) ^ uint8_t(kByteZero);
    if (kType == Q6_K)
      return bits(run / 4 * 64 + i % 4 * 16, run / 2 % 2 * 4, 4) | bits(128 + run / 4 * 32 + 16 * half, run % 4 * 2, 2)
                                                                       << 4;
    if (kType == Q4_K || kType == Q5_K) {
      const Sixteen low = bits(nibbles + run / 2 * 32 + 16 * half, run % 2 * 4, 4);
      return kType == Q4_K ? low : low | bits(16 + 16 * half, run, 1) << 4;
    }
    const Sixteen low = bits(nibbles + 16 * run, 4 * half, 4);
    if (kForm.bits == 4) return low;
    using Halves = uint64_t __attribute__((vector_size(16)));
    constexpr uint64_t kEachByte = 0x0101010101010101;
    const uint8_t* fifths = from + nibbles - 4 + 2 * half;
    const Sixteen spread = Sixteen(Halves{fifths[0] * kEachByte, fifths[1] * kEachByte} & 0x8040201008040201);
    return low | (Sixteen(spread != 0) & 16);
  }
};

// From a run's steps, of one vector of columns.
template <int Bits>
INLINE void write_run(const Words* steps, uint8_t* to) {
  Words words[Bits] = {};
  UNROLL for (int step = 0; step < kRunSteps; step++) {
    int done = 0;
    UNROLL for (int i = 0; i < 3; i++) {
      const Piece piece = kPieces<Bits>[step][i];
      if (!piece.width) break;
      words[piece.word] |= (steps[step] & in_each_byte(piece.width, done)) << (piece.bit - done);
      done += piece.width;
    }
  }
  UNROLL for (int word = 0; word < Bits; word++) store(to + 2 * word * sizeof(Words), words[word]);
}

template <int Form>
void pack_block_panel(const Weight& weight, const uint8_t* matrix, Index expert, Index index) {
  constexpr BlockForm kForm = kBlockForms[Form];
  constexpr int kSpan = 256;
  static constexpr uint8_t kNoRow[kForm.file_bytes] = {};
  const Index row_bytes = weight.inputs / kForm.size * kForm.file_bytes;
  alignas(64) uint8_t codes[kPanel][kSpan] = {};
  for (Index first = 0; first < weight.inputs; first += kSpan) {
    const int size = std::min<Index>(kSpan, weight.inputs - first);
    uint8_t* blocks = weight.panel(expert, index) + first / kForm.size * kForm.packed_bytes();
    for (int column = 0; column < kPanel; column++) {
      const bool exists = weight.output_of(index, column) < weight.outputs;
      const Index at = weight.row_of(expert, index, column) * row_bytes + first / kForm.size * kForm.file_bytes;
      for (int i = 0; i < size / kForm.size; i++) {
        const uint8_t* from = exists ? matrix + at + i * kForm.file_bytes : kNoRow;
        for (int line = 0; line < kForm.file_bytes; line += 64) __builtin_prefetch(from + kPanel * row_bytes + line);
        FileBlock<Form>::split(from, blocks + i * kForm.packed_bytes(), column, codes[column] + i * kForm.size);
      }
    }
    for (int v = 0; v < 2; v++) {
      Words steps[kSpan / 4 / kLanes][kLanes];
      for (int k = 0; k < size; k += 4 * kLanes) {
        Words(&square)[kLanes] = steps[k / 4 / kLanes];
        UNROLL for (int lane = 0; lane < kLanes; lane++) square[lane] = load<Words>(codes[v * kLanes + lane] + k);
        interleave(square);
      }
      for (int k = 0; k < size; k += kRunInputs) {
        uint8_t* run = blocks + k / kForm.size * kForm.packed_bytes() + kForm.codes_at();
        run += k % kForm.size / kRunInputs * kForm.run_bytes();
        write_run<kForm.bits>(reinterpret_cast<const Words*>(steps) + k / 4, run + v * sizeof(Words));
      }
    }
  }
}

inline Op pack_blocks(Context, Arguments in) {
  static constexpr auto kPackers = for_each_form([]<int Form> { return &pack_block_panel<Form>; });
  Array<uint8_t> matrix = in.array<uint8_t>();
  Weight weight(in);
  require(weight.blocks, "the weight has no blocks");
  require(
      matrix.size == weight.experts * weight.rows * (weight.inputs / weight.blocks->size) * weight.blocks->file_bytes,
      "the matrix is misshapen");
  weight.require_order();
  auto body = [&](Index task, int) {
    kPackers[weight.blocks - kBlockForms](weight, matrix.data, task / weight.panels, task % weight.panels);
  };
  co_yield Tasks(weight.experts * weight.panels, body);
}

template <int Form>
void unpack_blocks(const Weight& table, Index row, float* out) {
  using Block = PanelBlock<Form>;
  constexpr BlockForm kForm = Block::kForm;
  const int v = row % kPanel / kLanes, lane = row % kLanes;
  const uint8_t* block = table.panel(0, row / kPanel);
  for (Index first = 0; first < table.inputs; first += kForm.size, block += kForm.packed_bytes()) {
    for (int k = 0; k < kForm.size; k += kRunInputs) {
      const uint8_t* run = block + kForm.codes_at() + k / kRunInputs * kForm.run_bytes();
      uint8_t levels[kRunInputs];
      UNROLL for (int step = 0; step < kRunSteps; step++) store(levels + 4 * step, Block::levels(run, step, v)[lane]);
      for (uint8_t& level : levels) level -= kForm.zero;
      for (int i = 0; i < kRunInputs; i += kLanes) {
        const int group = (k + i) / kForm.group;
        Vec values =
            __builtin_convertvector(bytes_to_ints(levels + i), Vec) * Block::group_scales(block, group, v)[lane];
        if constexpr (kForm.offsets) values += Block::group_offsets(block, group, v)[lane];
        store(out + first + k + i, values);
      }
    }
  }
}

constexpr auto kBlockUnpackers = for_each_form([]<int Form> { return &unpack_blocks<Form>; });
