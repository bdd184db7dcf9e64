// Moves bytes between processes through memory that they share. Each ordered pair has a ring.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>
#include <vector>

#include "api.h"

namespace {

constexpr uint64_t RING_BYTES = 256 << 10;
// A rank that sleeps takes far longer to wake than an exchange takes. After this long, the wait is no exchange's.
constexpr std::chrono::milliseconds AWAKE(20);

// All zeros at first. The counts only grow.
struct Ring {
    alignas(128) std::atomic<uint64_t> written;
    alignas(128) std::atomic<uint64_t> read;
    alignas(128) uint8_t bytes[RING_BYTES];
};

// Moves as much of a parcel as the ring allows now, up to where it wraps.
bool advance(Ring& ring, Parcel& parcel, bool sending) {
    if (!parcel.size) return false;
    std::atomic<uint64_t>& own = sending ? ring.written : ring.read;
    const uint64_t done = own.load(std::memory_order_relaxed), at = done % RING_BYTES;
    const uint64_t limit = (sending ? ring.read : ring.written).load(std::memory_order_acquire) + sending * RING_BYTES;
    const uint64_t size = std::min({parcel.size, limit - done, RING_BYTES - at});
    if (!size) return false;
    memcpy(sending ? ring.bytes + at : parcel.bytes, sending ? parcel.bytes : ring.bytes + at, size);
    own.store(done + size, std::memory_order_release);
    parcel = {parcel.bytes + size, parcel.size - size};
    return true;
}

}  // namespace

size_t midspan_rings_bytes(int ranks) { return sizeof(Ring) * ranks * ranks; }

void midspan_all_to_all(void* memory, int ranks, int rank, Parcel* parcels) {
    Ring* rings = static_cast<Ring*>(memory);
    Parcel *outgoing = parcels, *incoming = parcels + ranks;
    if (outgoing[rank].size) memcpy(incoming[rank].bytes, outgoing[rank].bytes, outgoing[rank].size);
    outgoing[rank].size = incoming[rank].size = 0;
    auto last_moved = std::chrono::steady_clock::now();
    while (std::any_of(parcels, parcels + 2 * ranks, [](const Parcel& parcel) { return parcel.size; })) {
        bool moved = false;
        for (int peer = 0; peer < ranks; ++peer) {
            moved |= advance(rings[rank * ranks + peer], outgoing[peer], true);
            moved |= advance(rings[peer * ranks + rank], incoming[peer], false);
        }
        const auto now = std::chrono::steady_clock::now();
        if (moved)
            last_moved = now;
        else if (now - last_moved < AWAKE)
            std::this_thread::yield();
        else
            std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
}

void midspan_all_reduce(void* memory, int ranks, int rank, float* total, float* own, size_t count) {
    thread_local std::vector<float> all;
    thread_local std::vector<Parcel> parcels;
    all.resize(std::max(all.size(), ranks * count));
    parcels.assign(2 * ranks, {reinterpret_cast<uint8_t*>(own), count * sizeof(float)});
    for (int peer = 0; peer < ranks; ++peer)
        parcels[ranks + peer].bytes = reinterpret_cast<uint8_t*>(all.data() + peer * count);
    midspan_all_to_all(memory, ranks, rank, parcels.data());
    for (const float* theirs = all.data(); ranks--; theirs += count)
        for (size_t at = 0; at < count; ++at) total[at] += theirs[at];
}
