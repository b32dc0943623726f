// A NCCL communicator: a Unix socket between each pair of ranks, and the kernel that moves tensors over them.
#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "../cuda/kernels.h"
#include "operation.h"

namespace sim {

constexpr long kNcclMajor = 2, kNcclMinor = 28, kNcclPatch = 9;

// As torch's C10D_NCCL_CHECK words it.
[[noreturn]] inline void fail_in_nccl(const char* error, const std::string& details) {
  C10_THROW_ERROR(DistBackendError,
                  c10::str("NCCL error in: ", __FILE__, ":", __LINE__, ", ", error, ", NCCL version ",
                           kNcclMajor, ".", kNcclMinor, ".", kNcclPatch, "\n", details));
}

class Communicator {
 public:
  Stream& stream;

  // Blocks the host until all of `ranks` have come. The wait for the first of them, which sends the unique
  // id, has the store's timeout. The wait for the others is in ncclCommInitRank, and has none.
  Communicator(c10d::Store& store, const std::string& key, int rank, const std::vector<int>& ranks,
               Stream& stream)
      : stream(stream), rank_(rank) {
    static std::atomic<int> count;
    auto gpu = gpu_uuid(visible_gpus()[stream.device]), name = c10::str("simgpu-", getpid(), "-", count++);
    int listener = open_socket(name, bind);
    listen(listener, SOMAXCONN);
    store.set(c10::str(key, "/", rank), gpu + "," + name);

    std::map<int, std::string> names;
    for (int peer : ranks) {
      auto peer_key = c10::str(key, "/", peer);
      while (peer != ranks[0] && !store.check({peer_key})) sleep_for(kHostPollS);
      auto fields = split(store.get_to_str(peer_key));
      if (peer != rank && fields[0] == gpu) refuse_shared_gpu(peer);
      names[peer] = fields[1];
    }
    for (int peer : ranks) {
      if (peer < rank)
        ::send(sockets_[peer] = open_socket(names[peer], connect), &rank, sizeof rank, MSG_NOSIGNAL);
      if (peer > rank) accept_peer(listener);
    }
    close(listener);
  }

  ~Communicator() {
    for (auto [peer, socket] : sockets_) close(socket);
  }

  // NCCL runs a communicator's kernels in the order of their launch, whichever streams they are on.
  static MarkPtr launch(const std::shared_ptr<Communicator>& self, Stream& stream,
                        std::vector<Operation> operations) {
    bool is_captured = stream.is_capturing();
    if (!is_captured && self->last_) stream.wait(self->last_);
    auto reference = is_captured ? self->graph_reference_ : nullptr;
    stream.launch([self, operations, reference](Stream& stream) { self->run(stream, operations); });
    auto end = stream.record();
    if (!is_captured) self->last_ = end;
    return end;
  }

  // ncclCommFinalize waits for the communicator's kernels, and until every graph that holds one is destroyed.
  void finalize() {
    if (last_) await(last_);
    while (graph_reference_.use_count() > 1) sleep_for(kHostPollS);
  }

  // The kernels return, with whatever their outputs hold. ncclCommAbort does this and then `finalize`.
  void set_abort_flag() { is_aborted_ = true; }
  bool is_aborted() const { return is_aborted_; }

 private:
  // How soon a waiting kernel notices an abort.
  static constexpr int kPollMs = 100;
  // How soon the host notices that a peer has come, or that a graph has gone.
  static constexpr double kHostPollS = 0.005;

  struct Header {
    c10d::OpType type;
    size_t size;
    // When the sender's stream reached the operation.
    double time;
  };

  // A header and the bytes after it, on their way through a socket.
  struct Transfer {
    Header header, expected;
    char* data;
    size_t done = 0;

    bool is_done() const { return done == sizeof header + expected.size; }
    bool matches() const {
      return done < sizeof header || (header.type == expected.type && header.size == expected.size);
    }

    std::pair<char*, size_t> rest() {
      if (done < sizeof header) return {reinterpret_cast<char*>(&header) + done, sizeof header - done};
      return {data + done - sizeof header, sizeof header + expected.size - done};
    }
  };
  // By socket, and by POLLIN or POLLOUT.
  using Transfers = std::map<std::pair<int, short>, std::deque<Transfer>>;

  const int rank_;
  std::map<int, int> sockets_;
  MarkPtr last_;
  // Each kernel in a graph has a copy.
  const std::shared_ptr<char> graph_reference_ = std::make_shared<char>();
  std::atomic<bool> is_aborted_ = false;

  static int open_socket(const std::string& name, int (*attach)(int, const sockaddr*, socklen_t)) {
    sockaddr_un address{.sun_family = AF_UNIX};
    // After a null byte, the name is in the abstract namespace, and leaves no file behind.
    name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
    int opened = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    check_system(attach(opened, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0);
    return opened;
  }

  static void check_system(bool has_worked) {
    if (has_worked) return;
    fail_in_nccl("remote process exited or there was a network error",
                 "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting "
                 "prematurely.");
  }

  [[noreturn]] void refuse_shared_gpu(int peer) const {
    fail_in_nccl("invalid usage (run with NCCL_DEBUG=WARN for details)",
                 c10::str("ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\n",
                          "Last error:\nDuplicate GPU detected : rank ", rank_, " and rank ", peer,
                          " both on CUDA device ", format("%x000", pci_bus(visible_gpus()[stream.device]))));
  }

  void accept_peer(int listener) {
    int peer, accepted = TEMP_FAILURE_RETRY(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    check_system(TEMP_FAILURE_RETRY(::recv(accepted, &peer, sizeof peer, MSG_WAITALL)) == sizeof peer);
    // Two processes may claim the same rank.
    check_system(sockets_.try_emplace(peer, accepted).second);
  }

  // A NCCL kernel spins while it waits, so NVML shows a GPU that hangs in one as fully used.
  void run(Stream& stream, std::vector<Operation> operations) {
    RunningKernel running(stream.device);
    Transfers transfers;
    run_kernel(stream, [&] {
      for (auto& operation : operations) operation.stage(rank_);
    });
    for (auto& operation : operations)
      for (auto [direction, messages] : {std::pair(POLLOUT, &operation.sends), {POLLIN, &operation.receives}})
        for (auto& message : *messages) {
          if (message.peer == rank_) continue;
          Header header{operation.wire_type(), message.size(), stream.clock};
          transfers[{sockets_.at(message.peer), direction}].push_back({header, header, message.data()});
        }
    if (!exchange(transfers, stream.clock)) {
      while (!is_aborted_) sleep_for(kPollMs / 1000.0);
      return;
    }
    run_kernel(stream, [&] {
      for (auto& operation : operations) operation.finish();
    });
  }

  // False if a peer is gone, or is in another operation. The kernel then waits until it is aborted.
  bool exchange(Transfers& transfers, double& clock) {
    while (!transfers.empty() && !is_aborted_) {
      std::vector<pollfd> waits;
      for (auto& [key, queue] : transfers) waits.push_back({key.first, key.second, 0});
      poll(waits.data(), waits.size(), kPollMs);
      for (auto [socket, direction, is_ready] : waits) {
        if (!is_ready) continue;
        auto& queue = transfers[{socket, direction}];
        auto& transfer = queue.front();
        auto [start, size] = transfer.rest();
        auto moved = direction == POLLIN ? ::recv(socket, start, size, MSG_DONTWAIT)
                                         : ::send(socket, start, size, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (moved < 0 && errno == EAGAIN) continue;
        if (moved <= 0) return false;
        transfer.done += moved;
        if (!transfer.matches()) return false;
        if (!transfer.is_done()) continue;
        clock = std::max(clock, std::min(now(), transfer.header.time));
        queue.pop_front();
        if (queue.empty()) transfers.erase({socket, direction});
      }
    }
    return transfers.empty();
  }
};

}  // namespace sim
