#include "pool.h"

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace {

// Phases follow each other within microseconds. A longer wait means that the awaited thread has no
// core, so offer it this one.
template <class Condition>
void spin_until(const Condition& holds) {
    for (int spins = 0; !holds(); ++spins) {
        if (spins > 400) std::this_thread::yield();
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
    }
}

// A run of unclaimed tasks: the first in the low half of the word, the end in the high half.
struct alignas(128) Share {
    std::atomic<uint64_t> bounds{0};

    int claim(bool from_front) {
        uint64_t seen = bounds.load(std::memory_order_relaxed);
        for (;;) {
            const uint32_t first = uint32_t(seen), end = uint32_t(seen >> 32);
            if (first >= end) return -1;
            const uint64_t left = from_front ? seen + 1 : seen - (uint64_t(1) << 32);
            if (bounds.compare_exchange_weak(seen, left, std::memory_order_acquire))
                return int(from_front ? first : end - 1);
        }
    }
};

}  // namespace

struct Pool::State {
    std::vector<Share> shares;
    std::vector<std::thread> workers;
    std::mutex mutex;
    std::condition_variable woken;
    bool closing = false;

    alignas(128) std::atomic<uint32_t> phase{0};
    std::atomic<bool> awake{false};
    // Read only while holding a claimed task: the phase cannot end before that task does.
    const void* context = nullptr;
    Call call = nullptr;
    alignas(128) std::atomic<int> unfinished{0};

    explicit State(int threads) : shares(threads) {}

    void drain(int thread) {
        const int threads = int(shares.size());
        int done = 0;
        for (int offset = 0; offset < threads; ++offset) {
            Share& share = shares[(thread + offset) % threads];
            for (int task; (task = share.claim(offset == 0)) >= 0; ++done) call(context, task, thread);
        }
        if (done) unfinished.fetch_sub(done, std::memory_order_release);
    }

    void serve(int thread) {
        for (;;) {
            {
                std::unique_lock<std::mutex> lock(mutex);
                woken.wait(lock, [&] { return closing || awake; });
                if (closing) return;
            }
            while (awake) {
                const uint32_t seen = phase;
                drain(thread);
                spin_until([&] { return phase != seen || !awake; });
            }
        }
    }

    void close() {
        {
            std::lock_guard<std::mutex> lock(mutex);
            closing = true;
        }
        woken.notify_all();
        for (std::thread& worker : workers) worker.join();
    }
};

Pool::Pool(int threads) : threads(threads), state(new State(threads)) {
    try {
        for (int thread = 1; thread < threads; ++thread) state->workers.emplace_back(&State::serve, state, thread);
    } catch (...) {
        state->close();
        delete state;
        throw;
    }
}

Pool::~Pool() {
    state->close();
    delete state;
}

void Pool::wake() {
    {
        std::lock_guard<std::mutex> lock(state->mutex);
        state->awake = true;
    }
    state->woken.notify_all();
}

void Pool::rest() { state->awake = false; }

void Pool::dispatch(int tasks, const void* context, Call call) {
    if (tasks <= 1 || threads == 1) {
        for (int task = 0; task < tasks; ++task) call(context, task, 0);
        return;
    }
    state->context = context;
    state->call = call;
    state->unfinished.store(tasks, std::memory_order_relaxed);
    for (int thread = 0; thread < threads; ++thread) {
        const uint64_t first = uint64_t(tasks) * thread / threads, end = uint64_t(tasks) * (thread + 1) / threads;
        state->shares[thread].bounds.store(end << 32 | first, std::memory_order_release);
    }
    ++state->phase;
    state->drain(0);
    spin_until([&] { return state->unfinished.load(std::memory_order_acquire) == 0; });
}
