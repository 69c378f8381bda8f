// Parallel loops with cancellation, for one kernel call.
//
// Costs are estimates in cycles. Every loop that can be long goes through serial_for or
// parallel_for, which check for cancellation about every millisecond, so that Ctrl-C stops a
// kernel.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <thread>

namespace cmtp2 {

class ParallelContext {
  using Clock = std::chrono::steady_clock;

 public:
  // Distributes the tasks 0 .. task_count - 1 in chunks, to whichever thread asks next.
  class TaskQueue {
   public:
    TaskQueue(ParallelContext& context, int64_t task_count, int64_t chunk_size)
        : context_(context), task_count_(task_count), chunk_size_(chunk_size) {}

    template <class Body>
    void for_each(Body&& body) {
      for (int64_t first; (first = next_.fetch_add(chunk_size_)) < task_count_;) {
        if (first > 0) context_.check_cancellation();
        for (int64_t task = first, end = std::min(first + chunk_size_, task_count_); task < end;
             ++task)
          body(task);
      }
    }

   private:
    ParallelContext& context_;
    const int64_t task_count_, chunk_size_;
    std::atomic<int64_t> next_{0};
  };

  // check_signals throws to cancel the call. Only the calling thread runs it.
  ParallelContext(int thread_count, void (*check_signals)())
      : max_thread_count_(thread_count), check_signals_(check_signals) {}

  // Waking a thread costs microseconds, so each thread needs a minimum of work.
  int get_thread_count(double cycles) const {
    constexpr double kCyclesPerThread = 6e4;
    return int(std::clamp(cycles / kCyclesPerThread, 1.0, double(max_thread_count_)));
  }

  // Runs body(0) ... body(task_count - 1) on this thread, which may be inside parallel_for.
  template <class Body>
  void serial_for(int64_t task_count, double cycles_per_task, Body&& body) {
    const int64_t chunk_size = task_count * cycles_per_task < kCyclesPerCheckpoint
                                   ? task_count
                                   : get_max_chunk_size(cycles_per_task);
    for (int64_t first = 0; first < task_count; first += chunk_size) {
      if (first > 0) check_cancellation();
      for (int64_t task = first, end = std::min(first + chunk_size, task_count); task < end; ++task)
        body(task);
    }
  }

  // Runs worker(tasks) on each thread. A worker allocates its scratch memory, then calls
  // tasks.for_each. The first exception cancels the other threads, and is rethrown here.
  template <class Worker>
  void parallel_for(int64_t task_count, double cycles_per_task, int thread_count, Worker&& worker) {
    if (task_count == 0) return;
    thread_count = int(std::min<int64_t>(thread_count, task_count));
    const int64_t chunk_size = thread_count == 1 ? task_count : task_count / (32 * thread_count);
    TaskQueue tasks(*this, task_count,
                    std::clamp<int64_t>(chunk_size, 1, get_max_chunk_size(cycles_per_task)));
    // One thread never enters OpenMP, whose pool does not survive a fork.
    if (thread_count == 1) return worker(tasks);
    std::exception_ptr error;
    std::atomic<int> active_count{0};
    const auto run_guarded = [&](auto&& work) {
      try {
        work();
      } catch (...) {
        if (!is_cancelled_.exchange(true)) error = std::current_exception();
      }
    };
#pragma omp parallel num_threads(thread_count)
    {
      ++active_count;
      run_guarded([&] { worker(tasks); });
      --active_count;
      if (std::this_thread::get_id() == caller_thread_id_)
        run_guarded([&] { wait_until_idle(active_count); });
    }
    if (error) std::rethrow_exception(error);
  }

  template <class Worker>
  void parallel_for(int64_t task_count, double cycles_per_task, Worker&& worker) {
    parallel_for(task_count, cycles_per_task, get_thread_count(task_count * cycles_per_task),
                 worker);
  }

 private:
  struct Cancelled {};

  // Taking the GIL may wait 5 ms on another Python thread, so it must be rare.
  static constexpr std::chrono::milliseconds kSignalCheckInterval{100};

  static constexpr double kCyclesPerCheckpoint = 1e6;  // between two cancellation checks

  static int64_t get_max_chunk_size(double cycles_per_task) {
    return 1 + int64_t(kCyclesPerCheckpoint / (cycles_per_task + 1));
  }

  void check_cancellation() {
    if (is_cancelled_) throw Cancelled{};
    if (std::this_thread::get_id() != caller_thread_id_ || Clock::now() < next_check_time_) return;
    check_signals_();
    next_check_time_ = Clock::now() + kSignalCheckInterval;
  }

  // The calling thread keeps checking for signals while the other threads finish their tasks.
  void wait_until_idle(const std::atomic<int>& active_count) {
    using std::chrono_literals::operator""us;
    for (const auto start = Clock::now(); active_count > 0; check_cancellation())
      if (Clock::now() - start > 2000us) std::this_thread::sleep_for(100us);
  }

  const int max_thread_count_;
  void (*const check_signals_)();
  const std::thread::id caller_thread_id_ = std::this_thread::get_id();
  Clock::time_point next_check_time_ = Clock::now() + kSignalCheckInterval;
  std::atomic<bool> is_cancelled_{false};
};

using TaskQueue = ParallelContext::TaskQueue;

}  // namespace cmtp2
