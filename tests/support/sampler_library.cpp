// Native code for sampler_programs.py and sampler_stress.py, which call it through ctypes.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstddef>
#include <ctime>
#include <stdexcept>

namespace {

long now_ns(clockid_t clock) {
    timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

void spin(clockid_t clock, long ns) {
    for (long end = now_ns(clock) + ns; now_ns(clock) < end;)
        for (volatile int i = 0; i < 1000; i = i + 1) {}
}

[[gnu::noinline]] void throw_from(int depth) {
    if (depth == 0) throw std::runtime_error("expected");
    if (depth > 0) throw_from(depth - 1);
    asm volatile("");  // keeps the call from becoming a jump
}

// Makes one system call fail with EPERM in this process, as a container's rules can.
int forbid(unsigned number) {
    sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
           prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}

long handler_spin_ns;

}  // namespace

extern "C" {

// Returns how many exceptions were caught.
int throw_and_catch(int count) {
    int caught = 0;
    for (int i = 0; i < count; i++) {
        try {
            throw_from(i % 8);
        } catch (const std::runtime_error &) {
            caught++;
        }
    }
    return caught;
}

// Alternates work with calls that SA_RESTART does not restart. Returns how many of them failed.
int count_interrupted_calls(int count) {
    int failed = 0;
    for (int i = 0; i < count; i++) {
        timespec pause = {0, 10000};
        spin(CLOCK_MONOTONIC, 1000 * (i % 50));
        failed += (i % 2 ? ppoll(nullptr, 0, &pause, nullptr) : nanosleep(&pause, nullptr)) != 0;
    }
    return failed;
}

// Uses the CPU on a thread with the smallest stack that the C library allows. Returns 0 on success.
int spin_on_smallest_stack(int milliseconds) {
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN);
    auto run = [](void *milliseconds) -> void * {
        spin(CLOCK_THREAD_CPUTIME_ID, *static_cast<int *>(milliseconds) * 1000000L);
        return nullptr;
    };
    return pthread_create(&thread, &attributes, run, &milliseconds) || pthread_join(thread, nullptr);
}

// Uses the CPU with a signal stack of the recommended size, first outside a handler and then in one.
// The page below that stack is unmapped, so an overflow crashes. Returns 0 on success.
int spin_with_signal_stack(int milliseconds) {
    size_t page = getpagesize(), size = SIGSTKSZ;
    auto memory = static_cast<char *>(
        mmap(nullptr, page + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    stack_t stack = {memory + page, 0, size};
    struct sigaction action = {};
    action.sa_handler = [](int) { spin(CLOCK_THREAD_CPUTIME_ID, handler_spin_ns); };
    action.sa_flags = SA_ONSTACK;
    handler_spin_ns = milliseconds * 1000000L;
    if (mprotect(memory, page, PROT_NONE) || sigaltstack(&stack, nullptr)) return 1;
    spin(CLOCK_THREAD_CPUTIME_ID, handler_spin_ns);
    return sigaction(SIGUSR1, &action, nullptr) || raise(SIGUSR1);
}

void spin_microseconds(int count) { spin(CLOCK_MONOTONIC, count * 1000L); }

// Uses the CPU until the next time that `percent` of the kernel's tick has passed.
void spin_until_phase(int percent) {
    static long tick_start_ns;
    timespec tick;
    clock_getres(CLOCK_MONOTONIC_COARSE, &tick);
    // The coarse clock moves at each tick. Preemption can hide that moment, so check for it.
    while (!tick_start_ns) {
        long coarse = now_ns(CLOCK_MONOTONIC_COARSE), before;
        do before = now_ns(CLOCK_MONOTONIC);
        while (now_ns(CLOCK_MONOTONIC_COARSE) == coarse);
        if (now_ns(CLOCK_MONOTONIC) - before < 100000) tick_start_ns = before;
    }
    long phase = (now_ns(CLOCK_MONOTONIC) - tick_start_ns) % tick.tv_nsec;
    spin(CLOCK_MONOTONIC, (tick.tv_nsec * percent / 100 - phase + tick.tv_nsec) % tick.tv_nsec);
}

int forbid_perf_events() { return forbid(SYS_perf_event_open); }

int forbid_process_vm_readv() { return forbid(SYS_process_vm_readv); }
}
