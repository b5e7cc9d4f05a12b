// The limits of the card that the null GPU claims to be.
#pragma once

namespace h100 {
constexpr int major_capability = 9;
constexpr int multiprocessors = 132;
constexpr int warp_size = 32;
constexpr int threads_per_block = 1024;
constexpr int threads_per_multiprocessor = 2048;
constexpr int blocks_per_multiprocessor = 32;
constexpr int block_z = 64;
constexpr int grid_x = 2147483647;
constexpr int grid_y_and_z = 65535;
constexpr int registers = 65536;
constexpr int default_shared_bytes = 49152;
constexpr int most_shared_bytes = 232448;
constexpr int shared_bytes_per_multiprocessor = 233472;
constexpr int l2_bytes = 50 << 20;
constexpr double usable_gib = 78.6;  // 80 GB, less the CUDA context
}  // namespace h100
