// A Kokkos program that does not mention kprof. It is built both as an executable and as a
// library, whose `start` and `solve` are called from Python.
#include <Kokkos_Core.hpp>
#include <Kokkos_DualView.hpp>
#include <Kokkos_Profiling_ProfileSection.hpp>
#include <cstdio>
#include <cstdlib>

template <class T> struct Unlabelled {
    Kokkos::View<T *> x;
    KOKKOS_FUNCTION void operator()(int i) const { x(i) += 1; }
};

// A DualView emits no events if its host and device share a memory space, so define a second one.
struct Name {
    static constexpr const char *get_name() { return "Device"; }
};
using Device = Kokkos::Experimental::LogicalMemorySpace<
    Kokkos::HostSpace, Kokkos::Serial, Name,
    Kokkos::Experimental::LogicalSpaceSharesAccess::no_shared_access>;

extern "C" void solve() {
    const int n = 1000;
    Kokkos::View<double *> x("x", n), offsets("offsets", n), saved("saved", n);
    Kokkos::Profiling::ProfilingSection section("stepping");
    double sum = 0;
    Kokkos::Profiling::pushRegion("solve");
    for (int step = 0; step < 5; step++) {
        section.start();
        Kokkos::Profiling::pushRegion("step");
        Kokkos::parallel_for(n, Unlabelled<double>{x});
        Kokkos::parallel_scan("prefix", n, KOKKOS_LAMBDA(int i, double &total, bool last) {
            if (last) offsets(i) = total;
            total += x(i);
        });
        Kokkos::Profiling::popRegion();
        Kokkos::parallel_reduce("sum", n, KOKKOS_LAMBDA(int i, double &total) { total += offsets(i); }, sum);
        section.stop();
    }
    Kokkos::Profiling::popRegion();
    Kokkos::deep_copy(saved, offsets);
    Kokkos::Profiling::markEvent("saved");
    Kokkos::DualView<double *, Device> dual("dual", n);
    dual.modify_host();
    dual.sync_device();
    Kokkos::Tools::declareMetadata("mesh", "1000 cells");
    std::printf("sum %.0f\n", sum);
}

extern "C" void start() {
    Kokkos::initialize();
    std::atexit([] { Kokkos::finalize(); });
}

int main(int argc, char **argv) {
    Kokkos::initialize(argc, argv);
    const char *repeats = std::getenv("REPEATS");
    for (int count = repeats ? std::atoi(repeats) : 1; count > 0; count--) solve();
    Kokkos::finalize();
}
