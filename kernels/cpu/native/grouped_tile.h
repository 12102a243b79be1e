// The inner loop of a product with 4-bit weights, which meet blocks of int8 activations. `kernels/integer.py` defines
// it.
#pragma once
#include "quantize.h"
#include "tile.h"

// A weight's level lies from -16 to 15. It is multiplied with this added, as an unsigned byte.
constexpr int kLevelOffset = 16;

// How this instruction set adds the products of each lane's four levels with the four codes at `x`.
struct SmallDot {
#if defined(LOCKSTEP_BYTE_OFFSET)
  static constexpr bool kNative = true;
  static constexpr int kParts = 1;
  static INLINE Ints add(Ints sums, Ints w, const int8_t* x) { return dot_bytes(sums, w, x); }
  static INLINE Ints total(Ints sums) { return sums; }
#elif defined(__AVX2__)
  // In two int16 halves. They may wrap on the way, but 16 products without the offset fit.
  static constexpr bool kNative = true;
  static constexpr int kParts = 2;
  static INLINE Ints add(Ints sums, Ints w, const int8_t* x) { return dot_byte_pairs(sums, w, x); }
  static INLINE Ints total(Ints sums) { return add_halves(sums); }
#else
  static constexpr bool kNative = false;
  static constexpr int kParts = 1;
  static INLINE Ints add(Ints sums, Ints w, const int8_t* x) {
    for (int i = 0; i < 4; i++) sums += (w >> 8 * i & 255) * x[i];
    return sums;
  }
  static INLINE Ints total(Ints sums) { return sums; }
#endif
};

// A tile's inputs are [block][row] of `Inputs`.
template <int Block, bool Fp4>
struct GroupedTile {
  static constexpr int kRows = kShortTileRows;

  struct Inputs {
    int8_t codes[Block];  // of each eight, the four that meet a word's low nibbles come first
    float scale;
    uint32_t start;  // of each dot product, to cancel kLevelOffset
  };

  struct Scheme {
    static constexpr int kBlock = Block, kStep = 16;
    static INLINE void rotate(float*) {}
    static INLINE float largest_code(const float*, Index, float) { return 127; }
  };

  static Index row_bytes(const Weight& weight) { return weight.depth / Block * sizeof(Inputs); }

  static void pack(const Weight& weight, Index expert, TileRows x, uint8_t* tile) {
    for (Index row = 0; row < x.count; row++) pack_row(weight, expert, x.starts[row], tile, row, x.count);
  }

  static void pack_row(const Weight& weight, Index expert, const float* x, uint8_t* tile, Index row, Index rows) {
    Inputs* inputs = reinterpret_cast<Inputs*>(tile) + row;
    for (Index first = 0; first < weight.depth; first += Block, inputs += rows) {
      UNROLL for (int i = 0; i < Block; i += 16) __builtin_prefetch(x + first + i + kInputsAhead);
      float reordered[Block];
      const float* values = weight.order.data ? reordered : x + first;
      for (Index i = 0; weight.order.data && i < Block; i++)
        reordered[i] = x[weight.order[expert * weight.inputs + first + i]];
      int8_t codes[Block];
      inputs->scale = quantize_block<Scheme>(Block, codes, [=](Index i) { return load(values + i); });
      using Run = int8_t __attribute__((vector_size(16)));
      UNROLL for (int i = 0; i < Block; i += 16) {
        store(inputs->codes + i,
              __builtin_shuffle(load<Run>(codes + i), Run{0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15}));
      }
      if constexpr (SmallDot::kParts == 1) {
        inputs->start = -kLevelOffset * add_codes(codes, Block)[0];
      } else {
        // A lane's first two bytes meet the first four of each eight inputs.
        const Ints starts = -kLevelOffset * add_codes<4>(codes, Block);
        inputs->start = uint16_t(starts[0]) | uint32_t(starts[4 % kLanes]) << 16;
      }
    }
  }

  template <int Rows, int Panels>
  static void multiply(const Tile& tile) {
    constexpr Index kHeaderBytes = kPanel * (Fp4 ? 2 : 3), kBlockBytes = Block * kPanel / 2;
    // Where the registers allow, both of a panel's vectors meet each broadcast of the inputs.
    constexpr int kVecs = 2 * Rows + 8 <= kRegisters ? 2 : 1;
    const Inputs* inputs = reinterpret_cast<const Inputs*>(tile.x);
    const uint8_t *codes = tile.weights, *header = nullptr, *ahead = tile.ahead;
    const Index gap = tile.weight_gap, ahead_step = tile.ahead_step * (Block / 16);
    TileSums<Rows, Panels> sums = {};
    for (Index first = 0, group_end = 0; first < tile.depth; first += Block) {
      if (first == group_end) header = codes, codes += kHeaderBytes, group_end += tile.group_size;
      UNROLL for (int panel = 0; panel < Panels; panel++) {
        UNROLL for (int line = 0; line < kBlockBytes + kHeaderBytes; line += 64)
            prefetch_weights<Panels>(ahead + panel * gap + line, tile.transient);
        UNROLL for (int v = 0; v < 2; v += kVecs) {
          add_block<Rows, kVecs>(inputs, header + panel * gap, codes + panel * gap, v, sums[panel]);
          asm("" ::: "memory");  // or GCC keeps the broadcasts, in more registers than there are
        }
      }
      inputs += Rows, codes += kBlockBytes, ahead += ahead_step;
    }
    tile.write(sums);
  }

  // For `Vecs` of a panel's vectors, from `first` on.
  template <int Rows, int Vecs>
  static INLINE void add_block(const Inputs* inputs, const uint8_t* header, const uint8_t* codes, int first,
                               Vec (&sums)[Rows][2]) {
    Ints dots[Rows][Vecs], shifts[Vecs] = {};
    UNROLL for (int v = 0; v < Vecs; v++) {
      if (!Fp4) shifts[v] = (kLevelOffset - bytes_to_ints(header + (4 + first + v) * kLanes)) * 0x01010101;
      UNROLL for (int row = 0; row < Rows; row++) dots[row][v] = int32_t(inputs[row].start) + Ints{};
    }
    UNROLL for (int k = 0; k < Block; k += 4) {
      Ints levels[Vecs];
      UNROLL for (int v = 0; v < Vecs; v++) {
        Ints nibbles = Ints(load<Words>(codes + (k / 8 * 2 + first + v) * sizeof(Words)) >> k % 8 & 0x0f0f0f0f);
        levels[v] = Fp4 ? look_up(kFp4Table.data(), nibbles) : nibbles + shifts[v];
      }
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int v = 0; v < Vecs; v++) dots[row][v] =
            SmallDot::add(dots[row][v], levels[v], inputs[row].codes + k);
      }
      if (Vecs > 1) asm("" ::: "memory");  // or GCC unpacks far ahead, and spills
    }
    Vec scales[Vecs];
    UNROLL for (int v = 0; v < Vecs; v++) scales[v] = from_half(load<Shorts>(header + (first + v) * sizeof(Shorts)));
    UNROLL for (int row = 0; row < Rows; row++) {
      UNROLL for (int v = 0; v < Vecs; v++) {
        Vec dot = __builtin_convertvector(SmallDot::total(dots[row][v]), Vec);
        sums[row][first + v] = fused(dot, inputs[row].scale * scales[v], sums[row][first + v]);
      }
    }
  }
};
