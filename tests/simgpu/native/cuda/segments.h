// Where torch's caching allocator puts a tensor: in a block of a segment, which it has from the driver.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "../machine.h"

namespace sim {

inline int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

// One pool of blocks. Only their sizes and their order count, so the addresses are made up.
class Pool {
 public:
  // A block is split if at least this much of it would be left.
  explicit Pool(int64_t least_rest) : least_rest_(least_rest) {}

  void add_segment(int64_t size) {
    blocks_[end_] = {size, end_, size};
    unused_.emplace(size, end_);
    end_ += size;
  }

  // The address of the smallest unused block that is large enough.
  std::optional<int64_t> take(int64_t size) {
    auto found = unused_.lower_bound({size, 0});
    if (found == unused_.end()) return std::nullopt;
    auto [whole, address] = unused_.extract(found).value();
    if (auto& block = blocks_[address]; whole - size >= least_rest_) {
      block.size = size;
      blocks_[address + size] = {whole - size, block.segment, block.segment_size};
      unused_.emplace(whole - size, address + size);
    }
    return address;
  }

  int64_t size_at(int64_t address) const { return blocks_.at(address).size; }

  void give_back(int64_t address) {
    auto block = blocks_.find(address);
    auto take_over = [&](auto other) {
      return other->second.segment == block->second.segment &&
             unused_.erase({other->second.size, other->first});
    };
    if (auto next = std::next(block); next != blocks_.end() && take_over(next)) join_next(block);
    if (block != blocks_.begin() && take_over(std::prev(block))) join_next(--block);
    unused_.emplace(block->second.size, block->first);
  }

  // Drops the segments of which nothing is in use, and returns their size.
  int64_t release() {
    int64_t released = 0;
    for (auto [size, address] : std::set(unused_)) {
      if (size != blocks_[address].segment_size) continue;
      unused_.erase({size, address});
      blocks_.erase(address);
      released += size;
    }
    return released;
  }

  // What is unused in segments that are partly in use.
  int64_t inactive_split_bytes() const {
    int64_t sum = 0;
    for (auto [size, address] : unused_) sum += size == blocks_.at(address).segment_size ? 0 : size;
    return sum;
  }

 private:
  struct Span {
    int64_t size, segment, segment_size;
  };
  int64_t least_rest_, end_ = 0;
  std::map<int64_t, Span> blocks_;
  // Sizes and addresses.
  std::set<std::pair<int64_t, int64_t>> unused_;

  void join_next(std::map<int64_t, Span>::iterator block) {
    block->second.size += std::next(block)->second.size;
    blocks_.erase(std::next(block));
  }
};

// The two pools of one device.
struct Pools {
  static constexpr int64_t kBlockBytes = 512, kSmallBytes = kMiB, kPageBytes = 2 * kMiB;
  Pool small{kBlockBytes}, large{kSmallBytes + 1};

  Pool& of(int64_t size) { return size <= kSmallBytes ? small : large; }

  static int64_t segment_for(int64_t size) {
    return size > kSmallBytes && size < 10 * kMiB ? 20 * kMiB : round_up(size, kPageBytes);
  }
};

}  // namespace sim
