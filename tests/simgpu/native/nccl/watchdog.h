// ProcessGroupNCCL's watchdog, which ends the process when a collective times out, and its heartbeat monitor,
// which learns of other ranks' timeouts from the store. They print torch's messages.
#pragma once

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "../cuda/streams.h"

namespace sim {

struct PendingWork {
  uint64_t number;
  c10d::OpType type;
  int64_t numel_in, numel_out;
  double timeout_s;
  MarkPtr end;
  double launched = now();

  std::string timeout_message(int rank) const {
    return c10::str("[Rank ", rank,
                    "] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=", number,
                    ", OpType=", c10d::opTypeToString(type), ", NumelIn=", numel_in, ", NumelOut=", numel_out,
                    ", Timeout(ms)=", int64_t(1000 * timeout_s), ") ran for ",
                    int64_t(1000 * (now() - launched)), " milliseconds before timing out.");
  }
};

class Watchdog : public std::enable_shared_from_this<Watchdog> {
 public:
  // How many groups the process had made before this one.
  const int id = groups_made_++;

  Watchdog(c10::intrusive_ptr<c10d::Store> store, int rank) : rank_(rank) {
    // The key goes into the store under all prefixes, where it outlives the group.
    auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
    store_ = (prefixed ? prefixed->getUnderlyingNonPrefixStore() : store)->clone();
    if (id == 0) global_rank = rank;
  }

  // The rank in the first group, which torch takes for the default one.
  static inline int global_rank = 0;

  void start() {
    std::thread watching(&Watchdog::watch_works, shared_from_this());
    pthread_setname_np(watching.native_handle(), "pt_nccl_watchdg");
    watching.detach();
    if (id == 0 && setting("TORCH_NCCL_DUMP_ON_TIMEOUT", 1))
      std::thread(&Watchdog::watch_store, shared_from_this()).detach();
  }

  void stop() { is_stopped_ = true; }
  bool is_stopped() const { return is_stopped_; }

  void add(PendingWork work, std::string group) {
    Lock lock;
    group_ = std::move(group);
    last_enqueued_ = work.number;
    pending_.push_back(std::move(work));
  }

  void await_all() {
    Lock lock;
    auto pending = pending_;
    lock.unlock();
    for (const auto& work : pending) await(work.end);
  }

 private:
  static constexpr const char* kDumpKey = "exception_dump";
  // torch's kWatchdogThreadSleepMillis.
  static constexpr double kPollS = 0.1;
  // torch's default is 15 s, and it waits four times that before it aborts. No test could afford the minute.
  static constexpr double kDumpWaitMs = 100;

  static inline std::atomic<int> groups_made_;
  // A group of this process has timed out.
  static inline std::atomic<bool> has_timed_out_;
  const int rank_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::atomic<bool> is_stopped_ = false;
  std::deque<PendingWork> pending_;
  std::string group_;
  int64_t last_enqueued_ = -1, last_completed_ = -1;

  void log(char level, const std::string& message) const {
    time_t seconds = time(nullptr);
    tm parts;
    char stamp[32];
    strftime(stamp, sizeof stamp, "%m%d %H:%M:%S", localtime_r(&seconds, &parts));
    dprintf(2, "[rank%d]:[%c%s.000000000 ProcessGroupNCCL.cpp:684] %s\n", global_rank, level, stamp,
            message.c_str());
  }

  std::string prefix() const {
    Lock lock;
    return c10::str("[PG ID ", id, " PG GUID ", group_, " Rank ", rank_, "] ");
  }

  // torch's two messages have their own words for a collective.
  std::string status(const char* work) const {
    Lock lock;
    return c10::str("enqueued ", work, ": ", last_enqueued_, ", last completed ", work, ": ",
                    last_completed_);
  }

  std::optional<PendingWork> overdue_work() {
    Lock lock;
    std::erase_if(pending_, [&](const auto& work) {
      if (!work.end->is_done) return false;
      last_completed_ = work.number;
      return true;
    });
    // The time counts from the launch, not from when the kernel starts.
    for (const auto& work : pending_)
      if (now() - work.launched > work.timeout_s) return work;
    return {};
  }

  void watch_works() {
    for (; !is_stopped_; sleep_for(kPollS))
      if (auto work = overdue_work()) end_process(*work);
  }

  [[noreturn]] void end_process(const PendingWork& work) {
    auto message = work.timeout_message(rank_);
    log('E', message);
    log('E', c10::str(prefix(), " failure detected by watchdog at work sequence id: ", work.number,
                      " PG status: last ", status("work")));
    has_timed_out_ = true;
    try {
      auto* bytes = reinterpret_cast<uint8_t*>(&global_rank);
      store_->set(kDumpKey, std::vector(bytes, bytes + sizeof global_rank));
    } catch (const std::exception&) {
      log('E', prefix() + "Failed to broadcast signal exception_dump through TCPStore.");
    }
    log('E', prefix() + "First PG on this rank to signal dumping.");
    sleep_for(4 * setting("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", kDumpWaitMs) / 1000);
    auto work_prefix = c10::str("[Rank ", rank_, "] ");
    log('E', work_prefix +
                 "Some NCCL operations have failed or timed out. Due to the asynchronous nature of CUDA "
                 "kernels, subsequent GPU operations might run on corrupted/incomplete data.");
    log('E', work_prefix + "To avoid data inconsistency, we are taking the entire process down.");
    message = prefix() + "Process group watchdog thread terminated with exception: " + message;
    log('E', message);
    dprintf(2, "terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  %s\n",
            message.c_str());
    std::abort();
  }

  // Who has timed out. Empty if the group was shut down, or the store has gone.
  std::optional<std::string> await_dump_signal() try {
    do sleep_for(setting("TORCH_NCCL_COORD_CHECK_MILSEC", 1000) / 1000);
    while (!is_stopped_ && !has_timed_out_ && !store_->check({kDumpKey}));
    if (is_stopped_) return {};
    if (has_timed_out_) return "this local rank";
    log('E', prefix() + "Observed flight recorder dump signal from another rank via TCPStore.");
    auto bytes = store_->get(kDumpKey);
    int rank = -1;
    if (bytes.size() == sizeof rank) memcpy(&rank, bytes.data(), sizeof rank);
    return c10::str(" rank ", rank);
  } catch (const std::exception&) {
    return {};
  }

  void watch_store() {
    auto sender = await_dump_signal();
    if (!sender) return;
    log('E', c10::str(prefix(), "Received a dump signal due to a collective timeout from ", *sender,
                      " and we will try our best to dump the debug info. Last ", status("NCCL work"), "."));
    sleep_for(setting("TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC", 480));
    if (is_stopped_ || !setting("TORCH_NCCL_ENABLE_MONITORING", 1)) return;
    log('F', prefix() +
                 "Terminating the process after attempting to dump debug info, due to collective timeout or "
                 "exception.");
    std::abort();
  }
};

}  // namespace sim
