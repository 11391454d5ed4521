// A Kokkos program whose two kernels each spend their time in a function of their own.
#include <Kokkos_Core.hpp>
#include <cstdio>
#include <ctime>

namespace physics {
__attribute__((noinline)) double relax(double x) {
    for (int i = 0; i < 10000; i++) x = x * 0.999 + 0.5;
    return x;
}

__attribute__((noinline)) double energy(double x) {
    for (int i = 0; i < 10000; i++) x = x * 0.998 + 0.25;
    return x;
}
} // namespace physics

// Calls `launch` until it has used 0.3 s of CPU time, so that any machine takes samples of it.
template <class Launch> void repeat(Launch launch) {
    for (std::clock_t start = std::clock(); std::clock() - start < 0.3 * CLOCKS_PER_SEC;) launch();
}

int main(int argc, char **argv) {
    Kokkos::ScopeGuard kokkos(argc, argv);
    const int n = 100;
    Kokkos::View<double *> x("x", n);
    double sum = 0;
    repeat([&] {
        Kokkos::parallel_for("smooth", n, KOKKOS_LAMBDA(int i) { x(i) = physics::relax(x(i)); });
    });
    repeat([&] {
        auto add = KOKKOS_LAMBDA(int i, double &total) { total += physics::energy(x(i)); };
        Kokkos::parallel_reduce("total", n, add, sum);
    });
    std::printf("sum %.0f\n", sum);
}
